"""The candidates that may follow from one in which the job failed, the likeliest first."""

import itertools
from datetime import date
from typing import Iterator, List, Optional, Sequence, Tuple

from envdoctor.clone.candidates import Candidates
from envdoctor.clone.eras import YEAR, wheels_since
from envdoctor.clone.ideas import Candidate, Idea
from envdoctor.clone.outcomes import Tried
from envdoctor.clone.project import Project
from envdoctor.clone.releases import TORCHES
from envdoctor.clone.wants import Need, distribution_for
from envdoctor.knowledge.system_libraries import wheel_with, wheel_without
from envdoctor.model.imports import OwnModuleKind
from envdoctor.model.package_faults import FaultKind, PackageFault, Party
from envdoctor.model.units import numbers
from envdoctor.packages.moves import NAMED_KINDS

MONTH = YEAR / 12
YEARS_BACK = (1, 2, 4)
OF_TORCH = ("libcu", "libtorch", "libc10", "libnv")  # shared libraries that come with torch


class Moves:
    """Changes the idea behind one trial, to suit the error that it ended with."""

    def __init__(self, project: Project, candidates: Candidates, tried: Tried) -> None:
        self._project, self._candidates, self._faults = project, candidates, tried.attempt.faults
        self._base, self._idea = tried.candidate, tried.candidate.idea

    def _same_torch(self, idea: Idea) -> Optional[Candidate]:
        return self._candidates.on(idea, self._base.python, self._base.wheels)

    def _day_of(self, party: Optional[Party]) -> Optional[date]:
        release = self._base.releases.get(party.name) if party else None
        return release.day if release else None

    def _limited(self, name: str, specifier: str) -> Optional[Candidate]:
        idea = self._idea
        idea = idea.replace(
            limits={**idea.limits, name: specifier}, unpinned=(*idea.unpinned, name)
        )
        if name in TORCHES:
            return self._candidates.nearest(idea.replace(unpinned=(*idea.unpinned, *TORCHES)))
        return self._same_torch(idea)

    def _dated(self, name: str, day: Optional[date]) -> Optional[Candidate]:
        cutoffs, unpinned = {**self._idea.cutoffs, name: day}, (*self._idea.unpinned, name)
        return self._same_torch(self._idea.replace(cutoffs=cutoffs, unpinned=unpinned))

    def _with_the_absent(self) -> Iterator[Optional[Candidate]]:
        """Add each package that is absent, and each folder of the project that is not searched."""
        idea, wants = self._idea, self._base.wants
        for fault in (fault for fault in self._faults if fault.is_absent):
            own = self._project.finder.own_module(fault, self._project.imported)
            name = fault.supplier or distribution_for(fault.what, wants)
            if own and own.kind == OwnModuleKind.OFF_PATH:
                idea = idea.replace(paths=tuple(dict.fromkeys((*idea.paths, own.folder))))
            elif name and not own and name not in self._project.imported.own:
                limits = {**idea.limits, name: fault.specifier} if fault.specifier else idea.limits
                idea = idea.replace(added=(*idea.added, name), limits=limits)
        if idea != self._idea:
            yield self._same_torch(idea)

    def _of_library(self, fault: PackageFault, lacker: Party) -> Iterator[Optional[Candidate]]:
        """Move the one library that lacks something: back by a series or more, and then forward."""
        series, day = numbers(lacker.version)[:2], self._day_of(lacker)
        asked = self._day_of(fault.asker)
        if asked and day and abs(asked - day) > MONTH:
            yield self._dated(lacker.name, asked)
        if not fault.asker and day and day > self._idea.day + MONTH:
            yield self._dated(lacker.name, self._idea.day)
        if any(series):
            yield self._limited(lacker.name, f"<{'.'.join(map(str, series))}")
        if day:
            yield self._dated(lacker.name, day - YEAR)
        elif series[:1] > (0,):
            yield self._limited(lacker.name, f"<{series[0]}")
        yield self._dated(lacker.name, max(day, self._idea.day) + YEAR if day else None)
        if fault.is_certain and day:
            yield from (self._dated(lacker.name, day - n * YEAR) for n in YEARS_BACK[1:])

    def _to_suit_the_rest(self, fault: PackageFault) -> Iterator[Optional[Candidate]]:
        """Move the library that failed to the time of the Python, or of torch."""
        lacker, floor = fault.lacker, wheels_since(self._base.python)
        failed = fault.asker or (lacker if fault.kind == FaultKind.OTHER else None)
        day, torch = self._day_of(failed), self._base.releases["torch"].day
        if not failed or not day or failed.name in TORCHES:
            return
        if (lacker and lacker.name in TORCHES) or fault.what.startswith(OF_TORCH):
            if torch:
                yield self._dated(failed.name, torch + MONTH)
        elif day < floor and (self._idea.cutoff or self._idea.day) < floor:
            yield self._dated(failed.name, floor)

    def _for_system_library(self, fault: PackageFault) -> Iterator[Optional[Candidate]]:
        idea, asker, supplier = self._idea, fault.asker, wheel_with(fault.what)
        other = asker and wheel_without(asker.name, fault.what)
        if asker and other:
            limits = {**idea.limits, other: f"<={asker.version}"}
            swapped = idea.replace(added=(*idea.added, other), dropped=(*idea.dropped, asker.name))
            yield self._same_torch(swapped.replace(limits=limits))
        elif supplier:
            yield self._same_torch(
                idea.replace(
                    added=(*idea.added, supplier), cutoffs={**idea.cutoffs, supplier: None}
                )
            )
        elif fault.what.startswith(OF_TORCH):
            yield from self._to_suit_the_rest(fault)

    def _for_fault(self, fault: PackageFault) -> Iterator[Optional[Candidate]]:
        idea, lacker, asker = self._idea, fault.lacker, fault.asker
        if fault.kind == FaultKind.SYSTEM_LIBRARY:
            yield from self._for_system_library(fault)
            return
        if lacker and fault.specifier:
            yield self._limited(lacker.name, fault.specifier)
        wants = (self._base.wants.get(party.name) for party in fault.parties)
        unused = [want.name for want in wants if want and want.need == Need.IF_POSSIBLE]
        if unused and fault.at_import:
            yield self._same_torch(idea.replace(dropped=(*idea.dropped, *unused)))
        if not lacker or not asker or lacker.name in TORCHES:
            yield from self._to_suit_the_rest(fault)
        asked = self._day_of(asker or (lacker if fault.kind == FaultKind.OTHER else None))
        if asked and not (lacker and lacker.name in TORCHES):
            cutoff = min(asked + MONTH, idea.cutoff or date.max)
            yield self._same_torch(idea.replace(cutoff=cutoff, keeps_installed=False))
        if lacker and lacker.name not in TORCHES:
            yield from self._of_library(fault, lacker)

    def _other_days(self, faults: Sequence[PackageFault]) -> Iterator[date]:
        """Yield other times for the whole environment. The code is often older than its commit."""
        torch = self._base.releases["torch"].day or date.today()
        now = min(self._idea.day, torch + 3 * MONTH)
        if wheels_since(self._base.python) > self._idea.day or torch > self._idea.day:
            yield self._idea.day  # the examined Python was too new for the project's own time
        asked = (self._day_of(fault.asker) for fault in faults if fault.asker)
        yield from (day + MONTH for day in asked if day and day + 3 * MONTH < now)
        yield from (now - years * YEAR for years in YEARS_BACK)
        yield min(now + YEAR, date.today())
        yield date.today()

    def _of_packages(self) -> Iterator[Optional[Candidate]]:
        yield from self._with_the_absent()
        for fault in [each for each in self._faults if not each.is_absent or each.asker][:2]:
            yield from self._for_fault(fault)

    def _of_everything(self, unpinned: Tuple[str, ...]) -> Iterator[Optional[Candidate]]:
        """Choose Python, torch and the packages again, as they were at another time."""
        if self._faults and all(map(self._has_no_release, self._faults)):
            return
        anew = self._idea.replace(cutoff=None, cutoffs={}, keeps_installed=False, unpinned=unpinned)
        days = list(self._other_days(self._faults))
        if self._base.wants["torch"].exact and "torch" not in unpinned:
            days = days[:2]  # torch stays, so little else can move
        yield from (self._candidates.nearest(anew.replace(day=day)) for day in days)

    def _has_no_release(self, fault: PackageFault) -> bool:
        """Return whether another Python or torch cannot help with a fault."""
        if fault.kind == FaultKind.SYSTEM_LIBRARY:
            return not fault.what.startswith(OF_TORCH)
        # A folder of the project may lack the name, as an empty git submodule does.
        is_of_a_folder = fault.kind == FaultKind.NAME and "(unknown location)" in fault.error
        module = fault.top_module if fault.is_absent else fault.wanted_module
        return (
            (fault.is_absent or is_of_a_folder)
            and not (fault.asker or fault.lacker)
            and not self._project.finder.was_standard(module)
        )

    def _may_end(self, fault: PackageFault, candidate: Candidate) -> bool:
        """Return False if the name that is lacking would be asked of the same release again."""
        if fault.kind not in NAMED_KINDS or fault.is_absent:
            return True
        if not fault.lacker and candidate.python != self._base.python:
            return True
        versions = {name: each.version for name, each in candidate.releases.items()}
        return not fault.parties or any(versions.get(p.name) != p.version for p in fault.parties)

    def __iter__(self) -> Iterator[Candidate]:
        """Those that change none of the packages in the error come last."""
        unlikely = []
        for candidate in self._by_distance():
            if all(each.startswith("nvidia-") for each in candidate.key ^ self._base.key):
                continue
            if not self._faults or any(self._may_end(each, candidate) for each in self._faults):
                yield candidate
            elif candidate.wheels == self._base.wheels:  # it is not worth a download of torch
                unlikely.append(candidate)
        yield from unlikely

    def _by_distance(self) -> Iterator[Candidate]:
        """Those that depart further from the project's pins wait until the others have failed."""
        further: List[Candidate] = []
        unpinned, wants = self._idea.unpinned, self._base.wants
        for candidate in filter(
            None, itertools.chain(self._of_packages(), self._of_everything(unpinned))
        ):
            if candidate.distance <= self._base.distance or self._only_adds(candidate):
                yield candidate
            elif len(candidate.lacking) <= len(self._base.lacking):
                further.append(candidate)
        yield from sorted(further, key=lambda each: each.distance)
        if "torch" not in unpinned and any(wants[n].specifier for n in wants.keys() & TORCHES):
            yield from filter(None, self._of_everything((*unpinned, *TORCHES)))
        askers = [f.asker.name for f in self._faults if f.asker and f.asker.name not in TORCHES]
        yield from filter(None, (self._dated(name, None) for name in askers[:1]))

    def _only_adds(self, candidate: Candidate) -> bool:
        """An absent package has to be added, even if its own pin cannot be kept."""
        return candidate.idea.added != self._idea.added and not candidate.lacking
