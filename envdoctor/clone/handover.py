"""What the user gets with the environment: the line that activates it, and the lock file."""

import os
import re
from typing import Iterator, Mapping, Optional

from envdoctor.apply import journal as journals
from envdoctor.apply.environments import EnvironmentTrace, python_in
from envdoctor.clone.ideas import Candidate
from envdoctor.clone.imports import IMPORT_LINE
from envdoctor.clone.project import Project
from envdoctor.formats.text import shown_path
from envdoctor.model.errors import UsageError
from envdoctor.model.plans import Handover
from envdoctor.model.shell import C_SHELLS, POWERSHELLS, Shell, hide_credentials
from envdoctor.packages.project_layout import installable, source_text


def activation(folder: str, shell: Shell) -> str:
    scripts = shown_path(os.path.dirname(python_in(folder)))
    if shell.name == "cmd":
        return shell.command([os.path.join(scripts, "activate.bat")])
    if shell.name in POWERSHELLS:
        return shell.command([os.path.join(os.curdir, scripts, "activate.ps1")])
    ending = ".fish" if shell.name == "fish" else ".csh" if shell.name in C_SHELLS else ""
    script = os.path.join(scripts, f"activate{ending}").replace(os.sep, "/")
    return shell.command(["." if shell.name in ("sh", "dash") else "source", script])


def earlier_environment(project: Project) -> Optional[Handover]:
    """Return the environment that an earlier run made for this project and this interpreter.

    Only the user's own journals are believed, because a project can hold any file.
    """
    try:
        for journal in map(journals.load, reversed(journals.runs())):
            for line in journal.pending if journal.python == project.target.python else ():
                made = line.trace
                if not isinstance(made, EnvironmentTrace) or not (made.contents and made.is_there):
                    continue
                if os.path.dirname(made.folder) == str(project.declared.folder):
                    return Handover(
                        python_in(made.folder), activation(made.folder, project.host.shell)
                    )
    except UsageError:  # `envdoctor undo` reports unreadable journals
        pass
    return None


def _without_login(url: str) -> str:
    bare = re.sub(r"(?<=://)[^/\s]+@", "", url)
    return bare if hide_credentials(bare) == bare else hide_credentials(bare.partition("?")[0])


def _builds_by_itself(project: Project, folder: str) -> bool:
    """Return False if its setup.py needs other packages, which installers hide from a build."""
    text = source_text(os.path.join(folder, "setup.py"))
    imported = {name.partition(".")[0] for name in IMPORT_LINE.findall(text)} - {"setuptools"}
    return "setup_requires" not in text and all(map(project.finder.was_standard, imported))


def _own_lines(project: Project, candidate: Candidate) -> Iterator[str]:
    """Yield the project itself, if installing it leaves the other versions as they are."""
    as_declared = not candidate.broken_pins and not candidate.solution.left_out
    for path in candidate.idea.paths:
        folder = installable(path)
        relative = os.path.relpath(folder or path, project.declared.folder).replace(os.sep, "/")
        relative = relative if relative.startswith(".") else f"./{relative}"
        if folder and not _builds_by_itself(project, folder):
            options = "--no-deps --no-build-isolation"
            yield f"# Then install the project itself: pip install {options} -e {relative}"
        elif folder and as_declared and " " not in relative:
            yield f"-e {relative}"
        elif folder:
            yield f"# Then install the project itself: pip install --no-deps -e {relative}"
        else:
            yield f"# The job also needs this folder on PYTHONPATH: {relative}"


def lock_text(
    project: Project, candidate: Candidate, is_new: bool, versions: Mapping[str, str]
) -> str:
    """Return a requirements file of these installed versions, without those that were there."""
    releases = candidate.releases
    others = {"pip"} if is_new else project.installed.keys()
    lines = [
        f"# The versions that envdoctor installed for this project, on {project.host.system}.",
        f"# They need Python {candidate.python}. Install them with pip or uv: pip install -r FILE",
    ]
    for option, _, url in (each.partition("=") for each in candidate.options):
        lines += [f"{option} {_without_login(url)}"] if "://" in url else []
    later = []
    for name, version in sorted(versions.items()):
        release = releases.get(name)
        line = f"{name}=={version}"
        if release and release.address and release.version == version:
            line = f"{name} @ {_without_login(release.address)}"
        if release and not release.is_isolated:  # its line would make the whole file fail
            later.append(f'# Then build this one: pip install --no-build-isolation "{line}"')
        elif release or name not in others:
            lines.append(line)
    return "\n".join((*lines, *later, *_own_lines(project, candidate))) + "\n"
