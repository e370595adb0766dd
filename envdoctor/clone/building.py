"""Builds, in the sandbox, the wheels that a candidate needs and no index has."""

import email
import re
import shutil
import zipfile
from datetime import date
from pathlib import Path
from typing import Callable, Dict, Iterator, List, Optional, Tuple

from envdoctor.clone.candidates import Candidates
from envdoctor.clone.eras import YEAR, wheels_since
from envdoctor.clone.ideas import Candidate
from envdoctor.clone.project import Project
from envdoctor.clone.releases import NO_TORCH, Release, Releases
from envdoctor.clone.wants import Need
from envdoctor.model.record import Record

# Such a setup.py expects to run where the other packages are installed, as it did under old pips.
NEEDS_ITS_NEIGHBOURS = re.compile(
    rf"{NO_TORCH}|No module named '?(?!pkg_resources|distutils|imp\b)|(?i:cython|numpy|torch) is "
    r"(not installed|required)|(?i:install) (Cython|numpy|torch) (first|before)"
)


class Built(Record):
    wheel: Path
    is_isolated: bool  # False if it was built among the candidate's other packages


class Outcome(Record):
    """What came of a candidate's builds."""

    candidate: Candidate  # its releases say how they were built
    failed: Tuple[Release, ...]
    is_outdated: bool  # a wheel requires packages that were not known when it was chosen


def _version_and_requirements(wheel: Path) -> Tuple[str, Tuple[str, ...]]:
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (n for n in archive.namelist() if re.fullmatch(r"[^/]+-info/METADATA", n))
        metadata = email.message_from_bytes(archive.read(name))
    return metadata["Version"], tuple(metadata.get_all("Requires-Dist", ()))


class Builder:
    def __init__(self, project: Project, candidates: Candidates, folder: Path) -> None:
        self._project, self._candidates, self._folder = project, candidates, folder
        self._built: Dict[Tuple[object, ...], Built] = {}

    def wheels_for(self, candidate: Candidate) -> Path:
        """Each torch has its own folder, since a wheel that was compiled for one fits no other."""
        folder = self._folder / f"wheels-{candidate.python}-{candidate.wheels[0].version}"
        folder.mkdir(exist_ok=True)
        return folder

    @staticmethod
    def _days(candidate: Candidate, release: Release) -> Iterator[Optional[date]]:
        """Yield the times from which to take the build tools. New ones refuse many old archives."""
        cutoff, floor = candidate.solution.cutoff, wheels_since(candidate.python)
        yield cutoff
        tried = [cutoff or date.today()]
        # setuptools often runs on a Python that came a little after it.
        for earliest in (floor - 2 * YEAR, floor):
            day = release.day and max(release.day + YEAR / 12, earliest)
            if day and all(abs(day - each) > YEAR / 4 for each in tried):
                tried.append(day)
                yield day
        if cutoff:
            yield None

    def _isolated(self, index: Releases, candidate: Candidate, release: Release) -> Optional[Path]:
        for day in self._days(candidate, release):
            dated = (f"--exclude-newer={day}", f"--exclude-newer-package={release.name}=false")
            wheel = index.build(release, (*candidate.options, *(dated if day else ())))
            if wheel or not index.refusal or NEEDS_ITS_NEIGHBOURS.search(index.refusal):
                return wheel
        return None

    def _build(
        self, candidate: Candidate, release: Release, environment: Callable[[], str]
    ) -> Optional[Built]:
        want = candidate.wants.get(release.name)
        is_unused = bool(want and want.need == Need.IF_POSSIBLE)
        index = self._candidates.builds(candidate.python, is_hasty=is_unused)
        if not index:
            return None
        self._project.show(f"Building {release.name} {release.version} in the sandbox")
        wheel = self._isolated(index, candidate, release)
        if wheel:
            return Built(wheel, is_isolated=True)
        if is_unused or not NEEDS_ITS_NEIGHBOURS.search(index.refusal):
            return None
        python = environment()
        self._project.show(f"Building {release.name} {release.version}, which may take minutes")
        wheel = index.build_in(python, release, candidate.options)
        return Built(wheel, is_isolated=False) if wheel else None

    def _once(
        self, candidate: Candidate, release: Release, environment: Callable[[], str]
    ) -> Optional[Built]:
        for_any = (candidate.python, release.name, release.address or release.version)
        for_this_torch = (*for_any, candidate.wheels[0].version)
        built = self._built.get(for_any) or self._built.get(for_this_torch)
        built = built or self._build(candidate, release, environment)
        if built:
            self._built[for_any if built.is_isolated else for_this_torch] = built
        return built

    def build(self, candidate: Candidate, environment: Callable[[], str]) -> Outcome:
        """environment() returns a Python that has the candidate's wheels, and tools for builds."""
        releases, is_outdated = dict(candidate.releases), False
        failed: List[Release] = []
        findings = self._candidates.findings(candidate.python)
        for release in [each for each in releases.values() if not each.has_wheel]:
            built = self._once(candidate, release, environment)
            if not built:
                failed.append(release)
                continue
            shutil.copyfile(built.wheel, self.wheels_for(candidate) / built.wheel.name)
            releases[release.name] = release.replace(is_isolated=built.is_isolated)
            assumed = findings.metadata.pop((release.name, release.version), None)
            if assumed is not None:
                version, requirements = _version_and_requirements(built.wheel)
                findings.metadata[release.name, version] = requirements
                is_outdated |= (version, requirements) != (release.version, assumed)
        solution = candidate.solution.replace(releases=releases)
        return Outcome(candidate.replace(solution=solution), tuple(failed), is_outdated)
