"""Provides the VersionSearch fact: it sets the search up, and describes what came of it."""

import functools
import os
import re
from pathlib import Path
from typing import Callable, Iterator, List, Optional, Sequence, Tuple

from envdoctor.apply.packages import ChangePackages
from envdoctor.job.rehearsal.facts import rehearse
from envdoctor.knowledge.torch_builds import works_with_numpy2
from envdoctor.model.cure import Cure, VersionChange, VersionSearch
from envdoctor.model.errors import NotApplicable, Unknown
from envdoctor.model.imports import ImportTrial, JobImports, OwnModules
from envdoctor.model.installing import Installers, Request
from envdoctor.model.job import Launch, Rehearsal
from envdoctor.model.machine import Host
from envdoctor.model.package_faults import PackageFault
from envdoctor.model.plans import Step
from envdoctor.model.python import Interpreter, Packages, TorchBuild
from envdoctor.model.requirements import ProjectRequirements
from envdoctor.model.settings import ProgressLine, Settings, Target
from envdoctor.packages.candidates import Candidates
from envdoctor.packages.index import Index
from envdoctor.packages.index_settings import index_settings
from envdoctor.packages.installed import Installed
from envdoctor.packages.limits import Limits
from envdoctor.packages.search import Found, Search
from envdoctor.packages.trials import Job, Trials
from envdoctor.packages.uv import BuildSandbox, direct_runner, with_build_sandbox
from envdoctor.plugin.debug_log import debug
from envdoctor.plugin.declarations import fact
from envdoctor.plugin.facts import Facts
from envdoctor.plugin.runners import run_program
from envdoctor.process.scratch import scratch_folder

BUDGET_IN_TIMEOUTS = 10  # with the default --timeout, ten minutes
SECONDS_TO_NAME_A_PIN = 60
MOST_TO_COMPILE = 4 * 2**20  # bytes. PyYAML has less compiled code than this, and pandas has more
ABOUT_THE_MACHINE = (
    r"(?i)CUDA_HOME|nvcc|NVIDIA driver|no CUDA|no supported gpu|no GPUs? (is |are )?available"
    r"|You requested gpu|No space left|Permission denied"
)


def date_of_project(target: Target, *paths: str) -> Optional[str]:
    """Return the date of the last commit, or of the last that changed one of these paths.

    With these options, git runs no other program.
    """
    argv = ["git", "-C", target.cwd, "log", "-1", "--no-show-signature", "--format=%cI"]
    date = run_program([*argv, "--", *paths], target, 10).output.strip()
    return date if re.fullmatch(r"[\dTZ:+-]{20,25}", date) else None


def _why_no_release_helps(fault: PackageFault, limits: Limits) -> str:
    if fault.is_absent:
        name = fault.supplier or fault.top_module
        return f"the index has no working release of {name} for this Python and this torch"
    fixed = next((party for party in fault.parties[:2] if party.name in limits.fixed), None)
    if fixed:
        why = "stays as it is" if fixed.name == "torch" else "is not envdoctor's to replace"
        return f"{fixed} {why}, and no release of another package helps"
    if fault.lacker and not fault.asker and fault.what:
        return (
            f"no release of {fault.lacker.name} for this environment works with {fault.what}, so "
            "check how that name is spelt"
        )
    names = " or ".join(party.name for party in fault.parties[:2])
    return f"no other release of {names} helps, so the cause is probably not its version"


class _Session:
    """One search for the job's faults, with everything that its passes share."""

    def __init__(self, facts: Facts, folder: Path) -> None:
        self.facts, self.settings, self.target = facts, facts.get(Settings), facts.get(Target)
        self.interpreter, self.folder = facts.get(Interpreter), folder
        self.base = Installed.of(facts.get(Packages).installed.values(), self.interpreter)
        self.index_settings = index_settings(self.interpreter.prefix, os.environ)
        self.budget = BUDGET_IN_TIMEOUTS * self.settings.timeout
        project = facts.optional(ProjectRequirements) or ProjectRequirements()
        build = facts.optional(TorchBuild)
        old_torch = build and not works_with_numpy2(build.release, facts.get(Host))
        self.limits = Limits(self.base, project, "<2" if old_torch else "")
        imports = (facts.optional(JobImports) or JobImports()).imports
        job = Job(self.target, self.settings, imports, project, self._rehearser())
        self.trials = Trials(job, self.base, folder, self.budget, self._show)
        tried = facts.optional(ImportTrial) or ImportTrial()
        self.start = self.trials.judged({}, tried, facts.optional(Rehearsal))
        self.written = date_of_project(self.target)
        self.ran_out_of_time = False

    def _show(self, text: str) -> None:
        debug(text)
        (self.facts.at_hand(ProgressLine) or ProgressLine()).show(f"Searching for a cure. {text}")

    def _rehearser(self) -> Optional[Callable[[Target], Rehearsal]]:
        if not self.settings.rehearse:
            return None
        launch = self.facts.get(Launch)
        return lambda target: rehearse(launch, target, self.settings, self.facts)

    def _is_curable(self, fault: PackageFault) -> bool:
        own = (self.facts.optional(OwnModules) or OwnModules()).found
        if fault.wanted_module in own:
            return False
        return not fault.is_misspelling and not re.search(ABOUT_THE_MACHINE, fault.error)

    @property
    def _compiled(self) -> List[str]:
        """The packages that are never built. Old releases of NumPy and its like rarely compile."""
        return [name for name, each in self.base.items() if each.compiled_bytes > MOST_TO_COMPILE]

    def wheel_index(self) -> Index:
        folder = self.folder / "wheels"
        folder.mkdir()
        runner = direct_runner(folder, self.budget)
        return Index(folder, self.interpreter, self.index_settings, runner, [":all:"])

    def search(self, index: Index, limits: Limits) -> Optional[Found]:
        candidates = Candidates(self.base, index, limits, self.trials.announce)
        search = Search(self.start, candidates, self.trials, self.written, self._is_curable)
        found = search.run()
        self.ran_out_of_time |= search.ran_out_of_time
        return found

    def search_with_builds(self) -> Optional[Found]:
        """Search again with source archives. uv runs in the sandbox, since it runs their code."""

        def work(sandbox: BuildSandbox) -> Optional[Found]:
            folder, runner = sandbox.folder, sandbox.runner(self.budget)
            index = Index(folder, self.interpreter, self.index_settings, runner, self._compiled)
            return self.search(index, self.limits)

        builder = self.target.replace(cwd=str(self.folder))
        return with_build_sandbox(self.settings, builder, work)

    def _pins_in_the_way(self, index: Index) -> Iterator[str]:
        """Search again without the project's pins, to tell which of them rules out a cure."""
        if not any(each.specifier for each in self.trials.job.project.requirements):
            return
        with self.trials.extra_time(SECONDS_TO_NAME_A_PIN):
            found = self.search(index, self.limits.without_pins())
        for name, new in found.attempt.changes.items() if found else ():
            pin = new and self.limits.pin_against(name, new.version)
            if new and pin:
                yield (
                    f"{pin.location} pins {name}{pin.specifier}, and the cure needs {new.party}. "
                    "Change that pin, and run this command again"
                )

    def obstacle(self, index: Index, left: Sequence[PackageFault]) -> str:
        """Return why these faults have no cure."""
        if self.ran_out_of_time:
            return f"the search used up its {self.budget:g} s. A larger --timeout allows more"
        pin = next(self._pins_in_the_way(index), None)
        return pin or _why_no_release_helps(left[0], self.limits)

    def _risks(
        self, found: Found, changes: Sequence[VersionChange], wheels: Index, builds: bool
    ) -> Iterator[str]:
        yield from found.cautions
        for change in changes:
            if builds and change.after and not wheels.release(change.name, f"=={change.after}"):
                yield f"{change.name} has no wheel, so installing it runs its build script."
        for fault in self.start.faults:
            unexplained = not fault.is_certain and not fault.asker
            if unexplained and any(party.name in found.chosen for party in fault.parties):
                yield (
                    "The job runs with this version, but the error may have pointed to a real "
                    f"mistake: {fault.error}"
                )

    def steps(self, found: Found, builds: bool) -> Tuple[Step, ...]:
        changes = _changes(found, self.base)
        # A wheel that replaces another may be installed already, and have lost shared files.
        again = any(change.before == change.after for change in changes)
        options = () if again else ("--no-deps",)
        binary = () if builds else ("--only-binary", ":all:")
        request = Request(
            {each.name: each.after and f"=={each.after}" for each in changes},
            for_pip=(*options, *binary, *self.index_settings.for_pip),
            for_uv=(*options, *binary, *self.index_settings.for_uv),
            reinstall=again,
        )
        new = filter(None, found.attempt.changes.values())
        shared = {name for each in new for name in self.base.sharing_files_with(each)}
        return tuple(
            step.replace(overwrites=tuple(sorted(shared)))
            if isinstance(step, ChangePackages)
            else step
            for step in self.facts.get(Installers).steps(request)
        )

    def cure(self) -> Cure:
        wheels = self.wheel_index()
        found, builds = self.search(wheels, self.limits), False
        only_source = tuple(sorted(wheels.only_source.difference(self._compiled)))
        if only_source and self.settings.unsafe and not (found and found.attempt.works):
            built = self.search_with_builds()
            if built and (not found or built.attempt.reach > found.attempt.reach):
                found, builds = built, True
        attempt = found.attempt if found else self.start
        left = [fault for fault in self.start.faults if attempt.still_has(fault)]
        cure = Cure(
            uncured=tuple(fault.subject for fault in left),
            obstacle=self.obstacle(wheels, left) if left else None,
            only_source=() if self.settings.unsafe else only_source,
        )
        if not found:
            return cure
        changes = _changes(found, self.base)
        return cure.replace(
            changes=changes,
            steps=self.steps(found, builds),
            is_whole=attempt.works,
            trials=self.trials.count,
            cautions=tuple(self._risks(found, changes, wheels, builds)),
        )


def _changes(found: Found, base: Installed) -> Tuple[VersionChange, ...]:
    changes = (
        VersionChange(
            name,
            base[name].version if name in base else None,
            new.version if new else None,
            name in found.chosen,
        )
        for name, new in found.attempt.changes.items()
    )
    return tuple(sorted(changes, key=lambda each: (bool(each.after), not each.chosen, each.name)))


@fact
def version_search(settings: Settings, facts: Facts) -> VersionSearch:
    if not settings.searches:
        raise NotApplicable("only `envdoctor fix` reads the package index")

    @functools.lru_cache(maxsize=None)
    def cure() -> Cure:
        try:
            with scratch_folder() as folder:
                return _Session(facts, folder).cure()
        except Unknown as reason:
            return Cure(obstacle=str(reason))

    return VersionSearch(cure)
