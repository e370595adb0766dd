"""What the search varies, and the environment that follows from it."""

from datetime import date
from typing import FrozenSet, List, Mapping, Optional, Tuple

from msgspec import field

from envdoctor.clone.releases import Release
from envdoctor.clone.resolver import Solution
from envdoctor.clone.wants import Need, Want, Wants
from envdoctor.knowledge.torch_builds import (
    COMPANIONS,
    accepts,
    release_distance,
)
from envdoctor.model.python import Wheel
from envdoctor.model.record import Record
from envdoctor.model.units import MajorMinor


class Idea(Record):
    """What the search varies. The first idea is the project as its files describe it."""

    day: date  # torch and Python are those of this time
    cutoff: Optional[date] = None  # the other packages are those of this time, if it is another
    cutoffs: Mapping[str, Optional[date]] = field(default_factory=dict)
    limits: Mapping[str, str] = field(default_factory=dict)
    added: Tuple[str, ...] = ()
    dropped: Tuple[str, ...] = ()
    unpinned: Tuple[str, ...] = ()
    without_extras: Tuple[str, ...] = ()
    paths: Tuple[str, ...] = ()
    keeps_installed: bool = True  # whether the examined environment's versions are preferred


class Candidate(Record):
    """An environment that can be installed."""

    idea: Idea
    python: MajorMinor
    wheels: Tuple[Wheel, ...]  # torch, and then its companions
    wants: Wants  # with the project's own pins
    solution: Solution
    options: Tuple[str, ...] = ()  # they name the project's indexes, if those are used
    NOT_SHOWN = ("options",)

    @property
    def releases(self) -> Mapping[str, Release]:
        return self.solution.releases

    @property
    def key(self) -> FrozenSet[str]:
        versions = (f"{name}=={each.version}" for name, each in self.releases.items())
        return frozenset((str(self.python), *versions, *self.idea.paths))

    @property
    def broken_pins(self) -> List[Want]:
        return [
            want
            for name, want in self.wants.items()
            if name in self.releases and not accepts(want.specifier, self.releases[name].version)
        ]

    @property
    def lacking(self) -> List[Want]:
        """The packages that the job imports, and that cannot be had."""
        essential = (want for want in self.wants.values() if want.need == Need.ESSENTIAL)
        return [want for want in essential if want.name not in self.releases]

    @property
    def unmatched_companions(self) -> List[str]:
        """Those that are needed, and were not chosen together with torch as they have to be."""
        needed = {*self.releases, *(want.name for want in self.lacking)}
        return sorted(needed.intersection(COMPANIONS) - {wheel.project for wheel in self.wheels})

    @property
    def distance(self) -> Tuple[int, int, int]:
        """How far it is from what the project asks for."""
        return (
            len(self.lacking),
            distance_from_pin(self.wants["torch"], self.wheels[0]),
            len(self.broken_pins),
        )


def distance_from_pin(want: Want, torch: Wheel) -> int:
    """Return 0 for a torch that is within the pin, and more for one that is further from it."""
    if accepts(want.specifier, torch.release):
        return 0
    return 1 + (release_distance(want.exact, torch.release) if want.exact else 0)


def without_pins(wants: Wants, idea: Idea) -> Wants:
    """Lift the pins that the idea gives up. Its limits on torch take the place of a pin."""
    lifted = dict(wants)
    for name in wants.keys() & idea.unpinned:
        is_torch = name in ("torch", *COMPANIONS)
        lifted[name] = wants[name].replace(specifier=idea.limits.get(name, "") if is_torch else "")
    return lifted
