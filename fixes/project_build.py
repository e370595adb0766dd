"""Builds the modules that the project's setup.py makes, and that the job cannot do without."""

import contextlib
from typing import Callable, Iterator, Optional

from envdoctor.formats.text import shown_path
from envdoctor.model.imports import OwnModules, ProjectBuild
from envdoctor.model.plans import TryFirst
from envdoctor.plugin import EditFile, Finding, Plan, fix, unsafe


@fix("job.import-path")
def build_in_place(finding: Finding, own: OwnModules, builder: ProjectBuild) -> Optional[Plan]:
    module = own.found.get(finding.subject)
    if not module or not module.is_built_in_place:
        return None
    setup = shown_path(module.path)
    plan = unsafe(
        f"Build {module.module}, and add the new modules to the project. "
        "Your own files stay as they are.",
        cautions=(f"This runs a copy of {setup} in the sandbox.",),
    )

    @contextlib.contextmanager
    def settle(tell: Callable[[str], None]) -> Iterator[Plan]:
        tell(f"Building {module.module}, which may take minutes.")
        steps = (
            EditFile(path, None, content, about=f"Create {shown_path(path)}")
            for path, content in builder.build(module).items()
        )
        yield plan.replace(steps=tuple(steps))

    return plan.replace(steps=(TryFirst(f"Run `{setup} build_ext --inplace`", settle),))
