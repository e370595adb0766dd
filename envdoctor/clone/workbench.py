"""Installs a candidate into a scratch environment, and tries the job there in the sandbox."""

import contextlib
import itertools
import os
import re
from pathlib import Path
from typing import List, Sequence

from envdoctor.apply.base import Workplace
from envdoctor.apply.environments import python_in, site_in
from envdoctor.clone.building import Builder
from envdoctor.clone.candidates import Candidates
from envdoctor.clone.ideas import Candidate
from envdoctor.clone.installing import Installing, download_bytes
from envdoctor.clone.outcomes import Tried, judged
from envdoctor.clone.project import Project
from envdoctor.clone.releases import Release
from envdoctor.formats.text import read_text
from envdoctor.job.rehearsal.facts import rehearse
from envdoctor.knowledge.torch_builds import accepts
from envdoctor.model.clone import TrialEnd
from envdoctor.model.errors import StepFailed, Unknown
from envdoctor.model.job import Launch, Rehearsal
from envdoctor.model.python import packages_in
from envdoctor.model.requirements import ProjectRequirements
from envdoctor.model.settings import Target
from envdoctor.model.units import count, format_size
from envdoctor.packages.installed import Installed
from envdoctor.packages.trials import Attempt, Job, Trials
from envdoctor.process.containment.trial import NoWallHolds
from envdoctor.process.scratch import remove_scratch

PYTHONS = re.compile(r"^Requires-Python:(.{1,200})", re.MULTILINE)
BUILD_TOOLS = ("setuptools", "wheel", "pip", "packaging", "numpy", "cython")


class Unusable(Exception):
    """Some releases cannot be built or installed, or a build showed that more are required."""

    def __init__(self, releases: Sequence[Release], had_torch: bool = True) -> None:
        self.releases = releases
        self.had_torch = had_torch  # whether torch was downloaded before that was found out


def _is_runnable(launch: Launch) -> bool:
    try:
        launch.require_runnable()
    except Unknown:
        return False
    return True


class Workbench:
    """Its environments are links into uv's cache, so each release is downloaded only once."""

    def __init__(self, project: Project, candidates: Candidates, folder: Path) -> None:
        self._project, self.builder = project, Builder(project, candidates, folder)
        self._place, self._numbers = Workplace(folder, project.show), itertools.count(1)
        (folder / "uv.toml").touch()  # or uv would read the settings of a folder above this one

    def has_python(self, candidate: Candidate) -> bool:
        pythons = self._project.pythons
        if candidate.python in pythons.unavailable:
            return False
        if pythons.interpreter(candidate.python).path:
            return True
        self._project.show(f"Fetching Python {candidate.python}")
        return pythons.fetch(candidate.python, self._place)

    def _install(self, candidate: Candidate, folder: Path, purpose: str) -> None:
        """Raises Unusable, or Unknown if no single release is to blame."""
        releases = list(candidate.releases.values())
        size = download_bytes(releases)
        amount = f" (up to {format_size(size)} to download)" if size else ""
        doing = f"Installing {count(len(releases), 'package')} for {purpose}{amount}"
        place = self._place.replace(progress=lambda line: self._project.show(f"{doing}: {line}"))
        installing = Installing(self._project, candidate, self.builder.wheels_for(candidate))
        try:
            installing.environment(str(folder)).fill(place)
        except StepFailed as error:
            named = [r for r in releases if f"({r.name}=={r.version})" in str(error)]
            if not named or "space" in str(error):
                raise Unknown(f"the packages could not be installed: {error}") from error
            raise Unusable(named[:1]) from error

    def _for_builds(self, candidate: Candidate, folder: Path) -> str:
        """Return a Python with the candidate's wheels, and with what a setup.py often imports."""
        if not folder.exists():
            wheels = {name: each for name, each in candidate.releases.items() if each.has_wheel}
            candidate = candidate.replace(solution=candidate.solution.replace(releases=wheels))
            self._install(candidate, folder, "a build")
            installing = Installing(self._project, candidate, None)
            for name in (each for each in BUILD_TOOLS if each not in wheels):
                for step in installing.ways_to_add(name, str(folder)):
                    with contextlib.suppress(StepFailed):  # the build may do without it
                        step.fill(self._place)
                        break
        return python_in(str(folder))

    def _require_its_python(self, candidate: Candidate, folder: Path) -> None:
        """uv ignores an upper limit on Python, but pip would refuse the lock file because of it."""
        site = site_in(str(folder))
        version = self._project.pythons.interpreter(candidate.python).version
        for package in packages_in(site, os.listdir(site)):
            stated = PYTHONS.search(read_text(Path(package.record, "METADATA")))
            is_refused = stated and "<" in stated[1] and not accepts(stated[1].strip(), version)
            if is_refused and package.name in candidate.releases:
                raise Unusable([candidate.releases[package.name]])

    def _run(self, candidate: Candidate, folder: str) -> Tried:
        project, site = self._project, site_in(folder)
        interpreter = project.pythons.interpreter(candidate.python)
        installed = Installed.of(packages_in(site, os.listdir(site)), interpreter)
        seen: List[Rehearsal] = []

        def rehearser(target: Target) -> Rehearsal:
            seen.append(rehearse(project.launch, target, project.settings, project.facts))
            return seen[-1]

        declared = project.declared_on(candidate.python)
        job = Job(
            project.target.replace(python=python_in(folder)),
            project.settings,
            project.imported.statements,
            ProjectRequirements((*declared.listed, *declared.locked, *declared.mentioned)),
            rehearser if project.settings.rehearse and _is_runnable(project.launch) else None,
        )
        project.show(
            f"Trying the job with Python {candidate.python} and torch {installed['torch'].version}"
        )
        if not job.imports and not job.rehearse:
            return Tried(candidate, Attempt({}, installed), TrialEnd.UNTRIED)
        trials = Trials(job, installed, Path(folder), float("inf"), lambda text: None)
        try:
            attempt = trials.of_job({})
            lines = {each.location for each in job.imports if not each.keywords}
            if seen and any(fault.location in lines for fault in attempt.faults):
                # This finds the other imports that fail, so that trials can be compared by them.
                attempt = trials.judged({}, trials.of_imports({}, job.imports).imports, seen[-1])
        except NoWallHolds:
            return Tried(candidate, Attempt({}, installed), TrialEnd.UNTRIED)
        return judged(candidate, attempt, seen[-1] if seen else None, project)

    def tried(self, candidate: Candidate) -> Tried:
        """Raises Unusable if the candidate has to be chosen again."""
        folder = self._place.folder / f"environment-{next(self._numbers)}"
        for_builds = folder.with_name("for-builds")
        try:
            built = self.builder.build(candidate, lambda: self._for_builds(candidate, for_builds))
            if built.failed or built.is_outdated:
                raise Unusable(built.failed, had_torch=for_builds.exists())
            self._install(built.candidate, folder, "a trial")
            self._require_its_python(candidate, folder)
            return self._run(built.candidate, str(folder))
        finally:
            remove_scratch(folder)
            remove_scratch(for_builds)
