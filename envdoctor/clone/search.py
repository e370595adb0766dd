"""Tries candidates until the job starts, or stops for something that only the user can supply."""

import shutil
import time
from datetime import date
from pathlib import Path
from typing import Callable, Dict, FrozenSet, Iterator, List, Optional, Sequence, Set, Tuple

from envdoctor.clone.candidates import Candidates
from envdoctor.clone.eras import YEAR
from envdoctor.clone.ideas import Candidate, Idea
from envdoctor.clone.installing import download_bytes
from envdoctor.clone.moves import Moves
from envdoctor.clone.outcomes import Tried, in_light_of
from envdoctor.clone.project import Project
from envdoctor.clone.releases import Release
from envdoctor.clone.workbench import Unusable, Workbench
from envdoctor.model.clone import TrialEnd
from envdoctor.model.errors import Unknown
from envdoctor.model.record import Record
from envdoctor.model.units import format_size
from envdoctor.packages.cure import BUDGET_IN_TIMEOUTS

MOST_TRIALS = 20
MOST_TORCHES = 4  # each is a download of a gigabyte or more
MOST_TORCHES_FOR_A_VAGUE_ERROR = 3
MOST_MOVES_WITHOUT_PROGRESS = 3
MOST_TRIALS_FOR_A_VAGUE_ERROR = 6  # in a row, and without progress
MOST_REPLACEMENTS = 12  # of a candidate that cannot be installed
DISK_PER_DOWNLOAD = 4  # unpacked, and with room to spare
ENDS = {
    TrialEnd.IMPORTS_FAIL: "an import fails",
    TrialEnd.UNTRIED: "the job cannot be tried",
    TrialEnd.JOB_FAILS: "the job fails",
    TrialEnd.IMPORTS_WORK: "the imports work",
    TrialEnd.NEEDS_USER: "the imports work, and the job stops",
    TrialEnd.STEPPED: "the job took its first step",
}


class _Branch(Record):
    tried: Tried
    moves: Iterator[Candidate]
    stalled: int  # the number of moves since the job last got further


class Search:
    def __init__(
        self, project: Project, candidates: Candidates, folder: Path, tell: Callable[[str], None]
    ) -> None:
        self._project, self._candidates, self._folder = project, candidates, folder
        self.workbench, self._tell = Workbench(project, candidates, folder), tell
        self._seen: Set[FrozenSet[str]] = set()
        self._torches: Set[Tuple[object, ...]] = set()
        self.count = 0

    def _announce(self, candidate: Candidate, before: Optional[Candidate]) -> None:
        releases = candidate.releases
        new = [
            r for r in releases.values() if before and f"{r.name}=={r.version}" not in before.key
        ]
        text = (
            f"Trial {self.count + 1}: Python {candidate.python}, torch {releases['torch'].version}"
        )
        others = [f"{each.name} {each.version}" for each in new if each.name != "torch"]
        text += (
            f", {len(others)} other changes"
            if len(others) > 4
            else "".join(f", {each}" for each in others)
        )
        size = (
            download_bytes(list(releases.values()))
            if _torch_of(candidate) not in self._torches
            else None
        )
        self._tell(text + (f" (download: up to {format_size(size)})." if size else "."))

    def _without_extras(self, candidate: Candidate, failed: Sequence[Release]) -> Optional[Idea]:
        """Give up the extra that needs a failed release, as gym[mujoco] does, if there is one.

        Otherwise uv would go back through that package's releases, to one without the extra.
        """
        idea = candidate.idea
        for name, want in candidate.wants.items():
            if failed and want.extras and name not in idea.without_extras:
                plain = idea.replace(without_extras=(*idea.without_extras, name))
                found = self._candidates.on(plain, candidate.python, candidate.wheels)
                if found and any(each.name not in found.releases for each in failed):
                    return plain
        return None

    def _replacement(
        self, candidate: Candidate, unusable: Unusable, is_first: bool
    ) -> Optional[Candidate]:
        for release in unusable.releases:
            verb = "installed" if release.has_wheel else "built"
            self._tell(f"{release.name} {release.version} cannot be {verb}, so it is ruled out.")
        plain = self._without_extras(candidate, unusable.releases)
        for release in unusable.releases:
            self._candidates.refuse(candidate, release)
        idea = plain or candidate.idea.replace(
            cutoffs={**candidate.idea.cutoffs, **_later(candidate, unusable.releases)}
        )
        found = self._candidates.on(idea, candidate.python, candidate.wheels)
        is_worse = not found or found.distance > candidate.distance
        if is_first and is_worse and not unusable.had_torch:  # another Python may keep the pin
            return self._candidates.nearest(idea, prefers_examined=True)
        return found

    def _try(self, first: Candidate, before: Optional[Candidate] = None) -> Optional[Tried]:
        """Try a candidate, or the nearest to it whose Python and packages can really be had."""
        candidate: Optional[Candidate] = first
        announced = None
        for _ in range(MOST_REPLACEMENTS):
            if not candidate or candidate.key in self._seen:
                break
            if before and len(candidate.lacking) > len(before.lacking):
                break
            if not self.workbench.has_python(candidate):
                self._tell(f"Python {candidate.python} could not be fetched with uv or conda.")
                candidate = self._candidates.nearest(candidate.idea, prefers_examined=not before)
                continue
            if announced != _torch_of(candidate):
                self._announce(candidate, before)
                announced = _torch_of(candidate)
            try:
                tried = self.workbench.tried(candidate)
            except Unusable as unusable:
                candidate = self._replacement(candidate, unusable, is_first=not before)
                continue
            self.count += 1
            self._seen.add(candidate.key)
            self._torches.add(_torch_of(candidate))
            error = f" ({tried.error})" if tried.error else ""
            self._tell(f"Trial {self.count}: {ENDS[tried.end]}{error}.")
            return tried
        return None

    def _is_affordable(self, candidate: Candidate, tried: Tried) -> bool:
        if _torch_of(candidate) in self._torches:
            return True
        most = MOST_TORCHES_FOR_A_VAGUE_ERROR if tried.is_vague else MOST_TORCHES
        needed = DISK_PER_DOWNLOAD * (download_bytes(list(candidate.releases.values())) or 0)
        return len(self._torches) < most and shutil.disk_usage(self._folder).free > needed

    def _branch(self, tried: Tried, stalled: int) -> _Branch:
        return _Branch(tried, iter(Moves(self._project, self._candidates, tried)), stalled)

    def _next_branch(self, branch: _Branch, tried: Tried) -> Optional[_Branch]:
        """Return a branch from this trial, if it ended an error or got further."""
        before, faults = branch.tried, tried.attempt.faults
        if tried.progress > before.progress:
            return self._branch(tried, 0)
        ended = not all(map(tried.attempt.still_has, before.attempt.faults))
        only_absent = bool(faults) and all(f.is_absent and f.supplier for f in faults)
        promising = only_absent or (ended and tried.progress == before.progress)
        if promising and branch.stalled < MOST_MOVES_WITHOUT_PROGRESS:
            return self._branch(tried, branch.stalled + 1)
        return None

    def _has_ended(self, best: Tried, fruitless: int) -> bool:
        is_given_up = best.is_vague and fruitless >= MOST_TRIALS_FOR_A_VAGUE_ERROR
        return best.is_final or is_given_up or self.count >= MOST_TRIALS

    def run(self, first: Candidate) -> Tried:
        """Return the trial that got furthest. Raises Unknown if nothing can be installed."""
        best = self._try(first)
        if not best:
            raise Unknown("no Python and packages for this project could be installed")
        due = time.monotonic() + BUDGET_IN_TIMEOUTS * self._project.settings.timeout
        branches: List[_Branch] = [self._branch(best, 0)]
        fruitless = 0
        while branches and time.monotonic() < due and not self._has_ended(best, fruitless):
            branch = branches[-1]
            try:
                candidate = next(branch.moves, None)
                if not candidate:
                    branches.pop()
                    continue
                affordable = self._is_affordable(candidate, branch.tried)
                tried = self._try(candidate, branch.tried.candidate) if affordable else None
            except Unknown as reason:  # what has been found is still worth having
                self._tell(f"The search ends here, because {reason}.")
                break
            if tried:
                tried = in_light_of(branch.tried, tried)
                branches += filter(None, [self._next_branch(branch, tried)])
                fruitless = 0 if tried.progress > best.progress else fruitless + 1
                best = max(best, tried, key=_merit)
        return best


def _torch_of(candidate: Candidate) -> Tuple[object, ...]:
    return candidate.python, candidate.wheels[0].version


def _later(candidate: Candidate, failed: Sequence[Release]) -> Dict[str, date]:
    """Return later cutoffs for these. What breaks a build is likelier to be mended than new."""
    cutoff = candidate.solution.cutoff
    days = ((each.name, each.day + YEAR / 2) for each in failed if each.day and not each.has_wheel)
    return {
        name: day
        for name, day in days
        if cutoff and day > (candidate.idea.cutoffs.get(name, cutoff) or date.max)
    }


def _merit(tried: Tried) -> Tuple[object, ...]:
    """Of trials that got equally far, one that lacks no package is easier to repair."""
    return tried.progress, not any(fault.is_absent for fault in tried.attempt.faults)
