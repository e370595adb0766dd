"""Provides the ProjectBuild fact, which runs a copy of the project's setup.py in the sandbox."""

import os
import shutil
from pathlib import Path
from typing import Dict, Iterator, List, Sequence

from envdoctor.model.errors import NotApplicable, Unknown
from envdoctor.model.imports import OwnModule, ProjectBuild
from envdoctor.model.python import Interpreter, Packages
from envdoctor.model.settings import Settings, Target
from envdoctor.packages.cure import BUDGET_IN_TIMEOUTS, date_of_project
from envdoctor.packages.index import Index
from envdoctor.packages.index_settings import index_settings
from envdoctor.packages.project_layout import folders_below, source_text
from envdoctor.packages.uv import direct_runner
from envdoctor.plugin.declarations import fact
from envdoctor.process.child import lines_of
from envdoctor.process.containment.trial import Trial, contained
from envdoctor.process.scratch import scratch_folder

# Only these are copied, since a project may also hold a data set.
SOURCES = (
    *("", ".py", ".pyi", ".pyx", ".pxd", ".pxi", ".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h"),
    *(".hpp", ".inl", ".in", ".txt", ".md", ".rst", ".cfg", ".toml"),
)
LARGEST_SOURCE = 4 * 2**20
MODULES = (".py", ".so", ".pyd")
RUN_SETUP = (
    "import os, runpy, sys; os.chdir(sys.argv[1]); sys.argv[:2] = ['setup.py']; "
    "sys.path.insert(0, os.getcwd()); runpy.run_path('setup.py', run_name='__main__')"
)
# The first fails if a folder for the result does not exist yet.
WAYS = (("build_ext", "--inplace"), ("build_ext", "--build-lib", "."))
# The releases that still have what an old setup.py imports.
TOOLS = {"setuptools": "<70", "cython": "", "numpy": ""}


def _files(top: str, suffixes: Sequence[str]) -> Iterator[Path]:
    """Yield the regular files with these suffixes, as paths relative to top."""
    for folder in folders_below([top]):
        for path in sorted(Path(folder).iterdir()):
            if path.suffix in suffixes and path.is_file() and not path.is_symlink():
                yield path.relative_to(top)


def _copy_sources(project: str, copy: Path) -> None:
    for name in _files(project, SOURCES):
        if Path(project, name).stat().st_size <= LARGEST_SOURCE:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path(project, name), copy / name)


def _absent_tools(setup: str, packages: Packages, index: Index, target: Target) -> List[str]:
    """Unpack the tools that the environment lacks, and return their folders."""
    text, folders = source_text(setup).lower(), []
    for name, versions in TOOLS.items():
        if name not in packages.installed and (name == "setuptools" or name in text):
            day = None if versions else date_of_project(target)
            release = index.release(name, versions, before=day) or index.release(name, versions)
            unpacked = release and index.unpack(name, release.version)
            if unpacked:
                folders.append(unpacked.folder)
    return folders


def _build(
    trial: Trial, own: OwnModule, python: str, tools: Sequence[str], seconds: float
) -> Dict[str, bytes]:
    project = os.path.dirname(own.path)
    copy = trial.folder / "project" / os.path.basename(project)  # Cython goes by its name
    _copy_sources(project, copy)
    wanted, said = own.module.rpartition(".")[2], ""
    for way in WAYS:
        argv = [python, "-c", RUN_SETUP, str(copy), *way]
        finished = trial.run(argv, {"PYTHONPATH": os.pathsep.join(tools)}, seconds)
        made = [n for n in _files(str(copy), MODULES) if not os.path.lexists(Path(project, n))]
        if any(part.partition(".")[0] == wanted for name in made for part in name.parts):
            return {os.path.join(project, name): (copy / name).read_bytes() for name in made}
        said = said or " ".join(lines_of(finished.output)[-1:])
        if not finished.failure or finished.timed_out:
            break
    raise Unknown(f"setup.py did not make {own.module} ({said or 'it printed nothing'})")


@fact
def project_build(
    settings: Settings, target: Target, interpreter: Interpreter, packages: Packages
) -> ProjectBuild:
    if not settings.searches:
        raise NotApplicable("only `envdoctor fix` builds anything")
    seconds = BUDGET_IN_TIMEOUTS * settings.timeout

    def build(own: OwnModule) -> Dict[str, bytes]:
        with scratch_folder() as folder:
            sources = index_settings(interpreter.prefix, os.environ)
            index = Index(folder, interpreter, sources, direct_runner(folder, seconds), [":all:"])
            tools = _absent_tools(own.path, packages, index, target)
            return contained(
                settings, target, lambda trial: _build(trial, own, target.python, tools, seconds)
            )

    return ProjectBuild(build)
