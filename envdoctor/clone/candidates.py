"""Turns an idea of an environment into a Python, a torch and a whole set of releases."""

import collections
import contextlib
import itertools
from datetime import date
from pathlib import Path
from typing import Dict, Iterator, Optional, Sequence, Tuple

from envdoctor.clone import eras
from envdoctor.clone.ideas import Candidate, Idea, distance_from_pin, without_pins
from envdoctor.clone.project import Project
from envdoctor.clone.releases import NEVER_BUILT, Catalogue, Release, Releases
from envdoctor.clone.resolver import Findings, NeedsCompanions, Resolver, Terms
from envdoctor.clone.torches import Torches
from envdoctor.clone.wants import Need, Want, Wants
from envdoctor.knowledge.torch_builds import (
    accepts,
    other_pythons,
    works_with_numpy2,
)
from envdoctor.model.errors import Unknown
from envdoctor.model.python import Wheel
from envdoctor.model.units import MajorMinor, numbers
from envdoctor.packages.cure import BUDGET_IN_TIMEOUTS
from envdoctor.packages.uv import BuildSandbox, direct_runner

MOST_PYTHONS = 4  # that are compared for one idea
TOOLS = ("pip", "setuptools", "wheel")  # an environment comes with them, so nobody chose them


class Candidates:
    """Asks the indexes. Nothing large is downloaded."""

    def __init__(self, project: Project, torches: Torches, folder: Path) -> None:
        self._project, self._torches, self._folder = project, torches, folder
        self._findings: Dict[MajorMinor, Findings] = collections.defaultdict(Findings)
        self.sandbox: Optional[BuildSandbox] = None  # None if no archive may be built
        self.uses_named_indexes = False

    def findings(self, python: MajorMinor) -> Findings:
        return self._findings[python]

    def builds(self, python: MajorMinor, is_hasty: bool = False) -> Optional[Releases]:
        """Return the index with its source archives, if those may be built."""
        project, sandbox = self._project, self.sandbox
        if not sandbox:
            return None
        runner = sandbox.runner((1 if is_hasty else BUDGET_IN_TIMEOUTS) * project.settings.timeout)
        interpreter = project.pythons.interpreter(python)
        return Releases(sandbox.folder, interpreter, project.index_settings, runner, NEVER_BUILT)

    def index(self, python: MajorMinor) -> Catalogue:
        project = self._project
        interpreter, settings = project.pythons.interpreter(python), project.index_settings
        runner = direct_runner(self._folder, BUDGET_IN_TIMEOUTS * project.settings.timeout)
        wheels = Releases(self._folder, interpreter, settings, runner, [":all:"])
        answers = project.answers.setdefault(python, {})
        return Catalogue(wheels, self.builds(python), answers, self._findings[python].metadata)

    def refuse(self, candidate: Candidate, release: Release) -> None:
        """Rule out a release that could not be built or installed."""
        findings, want = self._findings[candidate.python], candidate.wants.get(release.name)
        is_unused = want and want.need == Need.IF_POSSIBLE and not release.has_wheel
        if is_unused and release.name not in findings.not_worth_building:
            findings.not_worth_building.add(release.name)
        else:
            findings.unbuildable.add((release.name, release.version))

    def _wants(self, idea: Idea, python: MajorMinor) -> Wants:
        wants = self._project.wants(python)
        for name in idea.added:
            wants[name] = wants.get(name, Want(name, Need.ESSENTIAL)).replace(need=Need.ESSENTIAL)
        for name in wants.keys() & idea.dropped:
            wants[name] = wants[name].replace(need=Need.IF_REQUIRED)
        return wants

    def _can_ask_for(self, want: Want, idea: Idea) -> bool:
        """What the project takes from a URL or a folder is never looked for on an index."""
        was_shown = want.name not in idea.added or self._project.settings.unsafe
        allowed = want.address and self.uses_named_indexes and self.sandbox and was_shown
        return want.address is None or bool(allowed and want.need == Need.ESSENTIAL)

    def _of_its_own_time(self, day: date, python: MajorMinor, wants: Wants) -> Dict[str, date]:
        """Return cutoffs for a project that is older than the Python.

        Compiled packages have to be as new as the Python. A library that is pure Python need not
        be, and its interface is likelier to match the code if it is not.
        """
        floor, index = eras.wheels_since(python), self.index(python)
        cutoffs: Dict[str, date] = {}
        if day > floor - eras.YEAR / 4:
            return cutoffs
        if day < eras.NUMPY_WITH_ALIASES < floor < eras.NUMPY_WITH_ALIASES + eras.YEAR:
            cutoffs["numpy"] = eras.NUMPY_WITH_ALIASES
        for name, want in wants.items():
            is_free = want.need == Need.ESSENTIAL and not want.exact and not want.address
            if is_free and name not in (*NEVER_BUILT, *TOOLS):
                asked = name + want.specifier
                found = index.of_wheels([asked], "--no-deps", f"--exclude-newer={day}").releases
                published = found and found[name].day
                if published and published > day - 2 * eras.YEAR:
                    cutoffs[name] = day
        return cutoffs

    def _terms(
        self, idea: Idea, python: MajorMinor, wants: Wants, wheels: Sequence[Wheel]
    ) -> Terms:
        project, torch = self._project, wheels[0]
        own = {wheel.project for wheel in wheels}
        others = {n: w for n, w in wants.items() if n not in own and self._can_ask_for(w, idea)}
        limits = {name: each for name, each in idea.limits.items() if name not in own}
        if not works_with_numpy2(torch.release, project.host) or torch.release < "2":
            limits["numpy"] = ",".join(filter(None, (limits.get("numpy"), "<2")))
        if numbers(torch.release) < (1, 11):  # its tensorboard module fails with a later one
            limits.setdefault("setuptools", "<59.6")
        day = max(idea.cutoff or idea.day, eras.wheels_since(python))
        is_recent = day > date.today() - eras.YEAR / 12
        in_examined = python == project.examined.release and not project.why_not_examined
        kept = project.installed.values() if in_examined and idea.keeps_installed else ()
        return Terms(
            others,
            tuple(map(self._torches.requirement, wheels)),
            limits,
            None if is_recent else day,
            {
                **self._of_its_own_time(idea.cutoff or idea.day, python, others),
                **self._torches.cutoffs(wheels, day, self.index(python)),
                **idea.cutoffs,
            },
            {each.name: each.version for each in kept if each.name not in (*TOOLS, *idea.cutoffs)},
            builds_unused=project.settings.unsafe,
            without_extras=idea.without_extras,
        )

    def _solved(
        self, idea: Idea, python: MajorMinor, wheels: Sequence[Wheel], options: Tuple[str, ...] = ()
    ) -> Optional[Candidate]:
        wants = self._wants(idea, python)
        terms = self._terms(idea, python, without_pins(wants, idea), wheels).replace(
            options=options
        )
        solution = Resolver(self.index(python), terms, python, self._findings[python]).solve()
        if not solution:
            return None
        releases = {**solution.releases}
        for wheel in wheels:
            releases[wheel.project] = self._torches.described(
                releases[wheel.project], wheel, python
            )
        solution = solution.replace(releases=releases)
        return Candidate(idea, python, tuple(wheels), wants, solution, options)

    def _with_named_indexes(self, found: Candidate) -> Candidate:
        """Ask the project's indexes too, if the user's lack something and the user has agreed."""
        named = self._project.declared.indexes
        wanting = found.lacking or any(want.name != "torch" for want in found.broken_pins)
        if not (named and self.uses_named_indexes and wanting):
            return found
        options = [f"--{'find-links' if i.is_page else 'extra-index-url'}={i.url}" for i in named]
        if "--index-strategy" not in self._project.index_settings.for_uv:
            options.append("--index-strategy=unsafe-best-match")
        with contextlib.suppress(Unknown, NeedsCompanions):  # such an index is often gone
            other = self._solved(found.idea, found.python, found.wheels, tuple(options))
            if other and other.distance < found.distance:
                return other
        return found

    def on(
        self, idea: Idea, python: MajorMinor, wheels: Sequence[Wheel] = ()
    ) -> Optional[Candidate]:
        """Return the candidate for one Python, with these wheels of torch if any are given."""
        self._project.show(f"Choosing versions for Python {python}")
        wants = without_pins(self._wants(idea, python), idea)
        chosen = wheels or self._torches.choose(idea.day, python, wants, self.index(python))
        try:
            found = self._solved(idea, python, chosen) if chosen else None
            brought = found.unmatched_companions if found else []
        except NeedsCompanions as needed:
            found, brought = None, list(needed.names)
        if brought and (wheels or not set(brought) <= set(idea.added)):
            return self.on(idea.replace(added=(*idea.added, *brought)), python)
        return found and self._with_named_indexes(found)

    def _pythons(self, idea: Idea, prefers_examined: bool) -> Iterator[MajorMinor]:
        """Yield the Pythons, the likeliest first."""
        project, declared = self._project, self._project.declared
        is_first = idea.day == project.written
        usual = (is_first and declared.python) or eras.python_at(idea.day)
        usual = max(usual, eras.OLDEST_GUESSED_PYTHON)
        pin = without_pins(project.wants(project.examined.release), idea)["torch"].specifier
        examined = None if project.why_not_examined else project.examined.release

        def rank(python: MajorMinor) -> Tuple[object, ...]:
            too_new = eras.wheels_since(python) > max(idea.day, eras.wheels_since(usual))
            serves = python == examined and (prefers_examined or not too_new)
            return (
                bool(other_pythons(pin, python, project.host)),
                not accepts(declared.pythons, f"{python}.99")
                and not accepts(declared.pythons, str(python)),
                not serves,
                too_new and not prefers_examined,
                python not in project.pythons.installed or abs(python.minor - usual.minor) > 3,
                abs(python.minor - usual.minor),
                python < eras.OLDEST_GUESSED_PYTHON,
            )

        if examined and examined >= eras.OLDEST_PYTHON and rank(examined)[:3] == (False,) * 3:
            yield examined  # this spares the search for other interpreters
            yield from sorted(set(project.pythons.versions()) - {examined}, key=rank)
        else:
            yield from sorted(project.pythons.versions(), key=rank)

    def _by_torch(self, idea: Idea, prefers_examined: bool) -> Iterator[Tuple[int, MajorMinor]]:
        """Yield each Python that has a torch, with its distance from the pin, the nearest first."""
        further = []
        for python in self._pythons(idea, prefers_examined):
            wants = without_pins(self._wants(idea, python), idea)
            wheels = self._torches.choose(idea.day, python, wants, self.index(python))
            if wheels and distance_from_pin(wants["torch"], wheels[0]):
                further.append((distance_from_pin(wants["torch"], wheels[0]), python))
            elif wheels:
                yield 0, python
            if len(further) > MOST_PYTHONS:
                break
        yield from sorted(further, key=lambda each: each[0])

    def nearest(self, idea: Idea, prefers_examined: bool = False) -> Optional[Candidate]:
        """Return the candidate that is nearest to the project's pins, on whichever Python."""
        best: Optional[Candidate] = None
        best_apart = 0
        for apart, python in itertools.islice(self._by_torch(idea, prefers_examined), MOST_PYTHONS):
            if best and not best.lacking and apart > best_apart:
                break
            found = self.on(idea, python)
            if found and (not best or found.distance < best.distance):
                best, best_apart = found, apart
            if best and not (any(best.distance) and best.solution.python_matters):
                break
        return best
