"""Finds the installable set that is nearest to the project's pins, and says where it departs."""

import re
from datetime import date, timedelta
from typing import Dict, Iterator, List, Mapping, Optional, Sequence, Set, Tuple

from msgspec import field

from envdoctor.clone.eras import YEAR
from envdoctor.clone.releases import NEVER_BUILT, Answer, Catalogue, Release
from envdoctor.clone.wants import Need, Want, Wants
from envdoctor.knowledge.torch_builds import COMPANIONS, in_any_variant
from envdoctor.model.python import canonical_name
from envdoctor.model.record import Record
from envdoctor.model.units import MajorMinor, numbers

MOST_STEPS = 300
MOST_FAILED_BUILDS = 3  # of one package. After that, only its wheels count
MOST_UNDATED = 3  # packages. With more, the index is taken to have no dates at all
NAME = r"[A-Za-z0-9][\w.-]{0,80}"
# How uv names a package: before a version, in backticks, or after one of these words.
MENTION = re.compile(
    rf"(?<![\w.-])({NAME})(?=[\[{{<>=!~`])|(?:require|depends on|versions? of|Because) ({NAME})"
)
NOT_NAMES = ("all", "only", "there", "you", "of", "exclude-newer", "exclude-newer-package")
TOO_NEW = re.compile(
    rf"`({NAME})` was filtered by `exclude-newer(?:-package)?`"
    r"(?:.{0,160}?was published at ([\d-]{10}))?"
)
UNDATED = re.compile(rf"(?<!\S)({NAME}?)-\d\S{{0,200}} is missing an upload date")
FAILED_BUILD = re.compile(rf"Failed to (?:download and )?build `({NAME})(?:==([\w.!+]+))?")
NO_VERSIONS = re.compile(rf"no versions? of ({NAME}(?<!\.))")
NO_WHEELS = re.compile(rf"all versions of ({NAME}) have no usable wheels")
NO_SUCH_RELEASE = re.compile(r"there is no version of|has no usable wheels|was not found in")
NOT_THERE = re.compile(r"was not found in the (package registry|provided package locations)")
ABOUT_THE_PYTHON = re.compile(r"no (usable )?wheels|Python ?[<>=]")
PRERELEASE = re.compile(rf"requested with a pre-release marker \(e\.g\., ({NAME}[<>=][\w.,<>=]+)\)")


class Terms(Record):
    """What a set of releases has to meet."""

    wants: Wants  # without torch and its companions
    fixed: Tuple[str, ...]  # the requirements for those, which never give way
    limits: Mapping[str, str]  # specifiers that never give way either
    cutoff: Optional[date]  # later releases are taken only if there is no other way
    cutoffs: Mapping[str, Optional[date]]  # the same, for single packages
    kept: Mapping[str, str] = field(default_factory=dict)  # installed versions, if they will do
    options: Tuple[str, ...] = ()
    builds_unused: bool = False  # whether a package that the job does not import may be built
    without_extras: Tuple[str, ...] = ()  # the packages whose extras need what cannot be built


class Findings:
    """What has been found out about releases for one Python. Each resolver starts from it."""

    def __init__(self) -> None:
        self.unbuildable: Set[Tuple[str, str]] = set()  # or else they could not be installed
        self.not_worth_building: Set[str] = set()  # unless the job turns out to import them
        # For the archives whose requirements uv cannot read. They have none until they are built.
        self.metadata: Dict[Tuple[str, str], Tuple[str, ...]] = {}
        self.refusals: Dict[Tuple[object, ...], str] = {}  # of pins that cannot be had at all


class Solution(Record):
    releases: Mapping[str, Release]
    reasons: Mapping[str, str]  # why each pin gave way
    left_out: Mapping[str, str]  # why each package is not installed
    only_source: Tuple[str, ...]  # those that a build might have supplied
    cutoff: Optional[date]
    without_extras: Tuple[str, ...]  # the packages whose extras could not be had
    python_matters: bool  # whether another Python might have avoided any of that


class NeedsCompanions(Exception):
    """A package requires torchvision or the like, which has to be chosen together with torch."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names


class Resolver:
    """Asks uv, and after each refusal gives up the least that uv's reason names."""

    def __init__(
        self, index: Catalogue, terms: Terms, python: MajorMinor, findings: Findings
    ) -> None:
        self._index, self._terms, self._python = index, terms, python
        self._findings, self._unbuildable = findings, findings.unbuildable
        self._wants = {
            name: want.replace(specifier=in_any_variant(want.specifier))
            for name, want in terms.wants.items()
        }
        self._kept = {
            name: version
            for name, version in terms.kept.items()
            if name not in terms.limits
            and not (name in self._wants and self._wants[name].specifier)
        }
        self._cutoff, self._cutoffs = terms.cutoff, dict(terms.cutoffs)
        self._looser: Dict[str, Iterator[str]] = {}
        self._prereleases: List[str] = []
        self._undated: Set[str] = set()
        self._reasons: Dict[str, str] = {}
        self._left_out: Dict[str, str] = {}
        self._only_source: Set[str] = set()
        self._without_extras = list(terms.without_extras)
        self._python_matters = False

    def _dates(self) -> Iterator[str]:
        if not self._cutoff:
            return
        yield f"--exclude-newer={self._cutoff}"
        exact = [*self._kept, *(name for name, want in self._wants.items() if want.exact)]
        for name, day in {**self._cutoffs, **dict.fromkeys(exact)}.items():
            yield f"--exclude-newer-package={name}={day or 'false'}"

    def _wheels_only(self) -> List[str]:
        failed = [name for name, _ in self._unbuildable]
        hopeless = {name for name in failed if failed.count(name) >= MOST_FAILED_BUILDS}
        unused = {name for name, want in self._wants.items() if want.need == Need.IF_POSSIBLE}
        if self._terms.builds_unused:
            unused &= self._findings.not_worth_building
        return sorted(hopeless | unused)

    def _key_of(self, want: Want) -> Tuple[object, ...]:
        """Return all that decides whether an exact pin can be had by itself."""
        limits = self._terms.limits.get(want.name), self._terms.options
        return want.name, want.specifier, want.need, want.name in self._wheels_only(), limits

    def _ask(self) -> Answer:
        for want in self._wants.values():
            if want.exact and self._key_of(want) in self._findings.refusals:
                return Answer(None, self._findings.refusals[self._key_of(want)])
        wanted = [*self._terms.fixed, *self._prereleases]
        limits = [name + specifier for name, specifier in self._terms.limits.items()]
        limits += [f"{name}=={version}" for name, version in self._kept.items()]
        limits += [f"{name}!={version}" for name, version in self._unbuildable]
        for name, want in self._wants.items():
            has_extras = want.extras and name not in self._without_extras
            extras = f"[{','.join(want.extras)}]" if has_extras else ""
            if want.need != Need.IF_REQUIRED:
                wanted.append(
                    name + extras + (f" @ {want.address}" if want.address else want.specifier)
                )
            elif want.specifier:
                limits.append(name + want.specifier)
        binary = (f"--only-binary={name}" for name in self._wheels_only())
        return self._index.answer(wanted, limits, [*self._dates(), *binary, *self._terms.options])

    def _allow_later(self, name: str, day: Optional[date] = None) -> bool:
        """Move one package's cutoff to a day, or by a growing step. Return whether it had one."""
        now = self._cutoffs.get(name, self._cutoff)
        if not self._cutoff or not now:
            return False
        later = day if day and day > now else now + max(YEAR, now - self._cutoff)
        self._cutoffs[name] = later if later < date.today() else None
        return True

    def _dates_give_way(self, said: str) -> bool:
        # A folder of wheels beside a dated index has no dates either, and that does no harm.
        lacking = set(map(canonical_name, NO_VERSIONS.findall(said))) - self._undated
        undated = lacking.intersection(map(canonical_name, UNDATED.findall(said)))
        self._undated |= undated
        self._cutoffs.update(dict.fromkeys(undated))
        if len(self._undated) > MOST_UNDATED:
            self._cutoff = None
        moved = [
            self._allow_later(name, date.fromisoformat(day) + timedelta(2) if day else None)
            for name, day in dict(TOO_NEW.findall(said)).items()
        ]
        return bool(undated) or any(moved)

    def _why(self, name: str, said: str, named: Sequence[str]) -> str:
        escaped = re.escape(name)
        if name in {*self._findings.not_worth_building, *(n for n, _ in self._unbuildable)}:
            return f"it fails to build or install on Python {self._python}"
        if re.search(rf"no versions? of {escaped}\b|{escaped} was not found", said):
            return "the index does not have it"
        if re.search(rf"Metadata for `{escaped}`", said):
            return "its metadata is invalid, so current installers refuse it"
        lacking = re.search(rf"Wheels are required for `({NAME})`", said)
        if lacking and lacking[1] != name:
            return f"it needs {lacking[1]}, which has no wheel for Python {self._python}"
        if ABOUT_THE_PYTHON.search(said):
            return f"it has no wheel for Python {self._python}"
        others = [each for each in named if each != name][:3]
        return f"it cannot be installed together with {', '.join(others) or 'the others'}"

    def _looser_pins(self, want: Want) -> Iterator[str]:
        """Yield the pin's series, then the next release that has a wheel, and then any."""
        if want.exact:
            series = ".".join(map(str, numbers(want.exact)[:2]))
            yield f"=={series}.*"
            above = f"{want.name}>{want.exact},!={series}.*"
            found = self._index.of_wheels([above], "--no-deps", "--resolution=lowest").releases
            if found:
                yield f"=={found[want.name].version}"
        yield ""

    def _loosen(self, want: Want, why: str) -> None:
        self._reasons.setdefault(want.name, why)
        looser = self._looser.setdefault(want.name, self._looser_pins(want))
        self._wants[want.name] = want.replace(specifier=next(looser))

    def _leave_out(self, want: Want, why: str) -> None:
        self._left_out[want.name] = why
        self._reasons.setdefault(want.name, why)
        self._wants[want.name] = Want(want.name, Need.IF_REQUIRED)

    def _failed_build(self, said: str) -> bool:
        """Leave an archive that uv cannot read to the builder, which has more ways to try."""
        found = FAILED_BUILD.search(said)
        if not found:
            return False
        name, want = canonical_name(found[1]), self._wants.get(canonical_name(found[1]))
        release = (name, found[2] or "0")  # uv gives no version for an address
        if release not in self._findings.metadata:
            self._findings.metadata[release] = ()
            return True
        if want and want.address:
            self._leave_out(want, "it fails to build")
            return True
        is_new = release not in self._unbuildable
        self._unbuildable.add(release)
        return is_new

    def _give_way(self, said: str) -> bool:
        """Change the terms so that uv's reason may no longer hold. Return False if none can."""
        prerelease = PRERELEASE.search(said)
        if prerelease and prerelease[1] not in self._prereleases:
            self._prereleases.append(prerelease[1])
            return True
        if self._failed_build(said) or self._dates_give_way(said):
            return True
        said = said[max(0, said.find("No solution found")) :]  # without the warnings before it
        words = (canonical_name((a or b).rstrip(".")) for a, b in MENTION.findall(said))
        named = [word for word in dict.fromkeys(words) if word not in NOT_NAMES]
        kept = [name for name in named if self._kept.pop(name, None)]
        if kept:
            return True
        wants = [self._wants[name] for name in named if name in self._wants]
        extended = [w.name for w in wants if w.extras and w.name not in self._without_extras]
        if extended and any(name not in self._wants for name in named):
            self._without_extras.append(extended[0])
            return True
        if len(named) == len(wants) == 1 and wants[0].exact and NO_SUCH_RELEASE.search(said):
            self._findings.refusals[self._key_of(wants[0])] = said
        # A pin on what another package depends on gives way before that package's own.
        wants.sort(key=lambda want: f"depends on {want.name}" not in said)
        possible = [want for want in wants if want.need == Need.IF_POSSIBLE]
        pinned = sorted((w for w in wants if w.specifier), key=lambda want: want.need.rank)
        essential = [want for want in wants if want.need == Need.ESSENTIAL]
        sourced = re.findall(rf"Wheels are required for `({NAME})`", said)
        if possible:
            self._leave_out(possible[0], self._why(possible[0].name, said, named))
            return True
        fixed = re.findall(NAME, " ".join(self._terms.fixed))
        companions = [name for name in named if name in COMPANIONS and name not in fixed]
        if companions:
            raise NeedsCompanions(companions)
        self._only_source.update(sourced)
        no_wheel_ever = any(name not in NEVER_BUILT for name in NO_WHEELS.findall(said))
        hopeless = no_wheel_ever or NOT_THERE.search(said)  # on any Python, and at any date
        self._python_matters |= bool(
            not hopeless and ABOUT_THE_PYTHON.search(said) or self._unbuildable
        )
        if pinned:
            self._loosen(pinned[0], self._why(pinned[0].name, said, named))
        elif not hopeless and sum(map(self._allow_later, named)):
            pass
        elif essential:
            self._leave_out(essential[0], self._why(essential[0].name, said, named))
        else:
            return False
        return True

    def solve(self) -> Optional[Solution]:
        """Return None if torch itself, or one of the limits, cannot be had.

        Raises NeedsCompanions.
        """
        for name in {name for name, _ in self._unbuildable} & self._wants.keys():
            if self._wants[name].address:  # it has no other release
                self._leave_out(self._wants[name], "it fails to build")
        for _ in range(MOST_STEPS):
            answer = self._ask()
            if answer.releases is not None:
                found = dict(answer.releases)
                for name in found.keys() & self._wants.keys():
                    found[name] = found[name].replace(address=self._wants[name].address or "")
                left_out = {name: why for name, why in self._left_out.items() if name not in found}
                return Solution(
                    found,
                    self._reasons,
                    left_out,
                    tuple(sorted(self._only_source)),
                    self._cutoff,
                    tuple(name for name in self._without_extras if name in found),
                    self._python_matters,
                )
            if not self._give_way(answer.refusal):
                return None
        return None
