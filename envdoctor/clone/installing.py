"""The steps that install a candidate: into a new environment, or into the examined one."""

import os
from pathlib import Path
from typing import Iterator, List, Optional, Sequence, Tuple

from envdoctor.apply.environments import PATHS_FILE, MakeEnvironment, paths_text, python_in
from envdoctor.apply.files import EditFile
from envdoctor.apply.packages import ChangePackages
from envdoctor.clone.ideas import Candidate
from envdoctor.clone.project import Project
from envdoctor.clone.releases import Release
from envdoctor.clone.wants import Need
from envdoctor.model.plans import Step
from envdoctor.model.python import Installer, InstallerKind
from envdoctor.model.units import count
from envdoctor.packages.uv import uv_program

FETCHED_PYTHON = "base-python"  # the folder in the environment, so that undo removes it too


def free_name(folder: Path, stem: str, suffix: str = "") -> str:
    """Return the first path such as .venv, .venv-2 and .venv-3 at which there is nothing."""
    path, number = folder / f"{stem}{suffix}", 1
    while os.path.lexists(path):
        number += 1
        path = folder / f"{stem}-{number}{suffix}"
    return str(path)


def download_bytes(releases: Sequence[Release]) -> Optional[int]:
    return sum(each.size or 0 for each in releases) or None


class Installing:
    """No step builds anything. What has no wheel comes from the folder of the sandbox's builds."""

    def __init__(self, project: Project, candidate: Candidate, built: Optional[Path]) -> None:
        self._project, self._candidate, self._built = project, candidate, built
        self._releases = list(candidate.releases.values())

    @property
    def _options(self) -> Tuple[str, ...]:
        builds = self._built and not all(each.has_wheel for each in self._releases)
        links = ("--find-links", str(self._built)) if builds else ()
        indexes = (*self._project.index_settings.for_uv, *self._candidate.options)
        return ("--no-deps", "--only-binary", ":all:", *indexes, *links)

    def _requirement(self, release: Release) -> str:
        """What was built from an address is named by its file, since an index may have the name."""
        if release.has_wheel or not release.address or not self._built:
            return release.requirement
        wheel = next(filter(release.is_built_as, self._built.iterdir()))
        return release.replace(address=wheel.as_uri()).requirement

    def _requirements(self, releases: Sequence[Release]) -> Tuple[str, ...]:
        return tuple(map(self._requirement, releases))

    def _in_words(self, releases: Sequence[Release]) -> str:
        """Name torch first, then what the project asks for, and then the rest."""
        wants = self._candidate.wants
        asked: List[str] = []
        others: List[str] = []
        for each in sorted(releases, key=lambda each: each.name != "torch"):
            is_asked = each.name in wants and wants[each.name].need != Need.IF_REQUIRED
            (asked if is_asked else others).append(f"{each.name} {each.version}")
        rest = f". These need {len(others)} more: {', '.join(others)}" if asked and others else ""
        return f"{count(len(releases), 'package')}: {', '.join(asked or others)}{rest}"

    def environment(self, folder: str, fetches: bool = False) -> MakeEnvironment:
        """With fetches, an interpreter that is only in the scratch folder is fetched again."""
        pythons, version = self._project.pythons, self._candidate.python
        interpreter, uv = pythons.interpreter(version), uv_program()
        base, fetched = interpreter.path, pythons.fetched.get(version)
        variables = self._project.index_settings.uv_variables
        commands: List[Tuple[str, ...]] = []
        if fetched and fetches:
            inside = os.path.join(folder, FETCHED_PYTHON)
            commands.append((*fetched.command, inside))
            base, variables = os.path.join(inside, fetched.inside), (*variables, *fetched.variables)
        commands.append((uv, "venv", "--no-project", "--allow-existing", "--python", base, folder))
        install = (uv, "pip", "install", "--python", python_in(folder), *self._options)
        commands.append((*install, *self._requirements(self._releases)))
        source = f"from {base}" if base and not fetched else "which uv or conda fetches"
        return MakeEnvironment(
            folder,
            f"Python {version} ({source}) and {self._in_words(self._releases)}",
            tuple(commands),
            # Without its own pip, `pip install` in this environment would run another Python's.
            (*install, "pip") if fetches else (),
            self._candidate.idea.paths,
            variables,
            download_bytes(self._releases),
        )

    def ways_to_add(self, name: str, folder: str) -> Iterator[MakeEnvironment]:
        """Yield steps that add a package to a scratch environment: of its time, or the newest."""
        settings, cutoff = self._project.index_settings, self._candidate.solution.cutoff
        install = (uv_program(), "pip", "install", "--python", python_in(folder), *settings.for_uv)
        for dated in ([f"--exclude-newer={cutoff}"], []) if cutoff else ([],):
            command = (*install, "--only-binary", ":all:", *dated, name)
            yield MakeEnvironment(folder, "", (command,), variables=settings.uv_variables)

    def into_examined(self) -> Tuple[Step, ...]:
        project, paths = self._project, self._candidate.idea.paths
        versions = {name: each.version for name, each in project.installed.items()}
        new = [each for each in self._releases if versions.get(each.name) != each.version]
        command = (uv_program(), "pip", "install", "--python", project.examined.path)
        install = ChangePackages(
            Installer(InstallerKind.UV, command, project.examined.site),
            self._requirements(new),
            self._options,
            download_bytes(new),
            shell=project.host.shell,
            variables=project.index_settings.uv_variables,
            about=self._in_words(new),
        )
        file = free_name(Path(project.examined.site), *os.path.splitext(PATHS_FILE))
        about = f"Let Python find the project's own code, through {os.path.basename(file)}"
        add_paths = EditFile(file, None, paths_text(paths), about=about)
        return (install, add_paths) if paths else (install,)
