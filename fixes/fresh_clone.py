"""Sets up a project that has no environment yet, with all that its job needs."""

import contextlib
from typing import Callable, Iterator, List, Optional

from envdoctor.formats.text import shown_path
from envdoctor.model.clone import FreshClone, Proposal, Setup, TorchWish, TrialEnd
from envdoctor.model.findings import Safety
from envdoctor.model.machine import Host, System, UsableGpus
from envdoctor.model.plans import Handover, TryFirst
from envdoctor.model.python import Wheel
from envdoctor.model.units import count
from envdoctor.plugin import (
    Facts,
    Finding,
    NotApplicable,
    Plan,
    Settings,
    Target,
    Unknown,
    fix,
    manual,
)

from . import torch_build
from .build_choice import Needs, choose
from .wheel_sources import Listing, Source, Usual

# What is found about the examined environment's packages says nothing about the one to be made.
COVERED = ("packages", "job.import-path", "job.pin-mismatch", "job.unexplained", "job.own-error")
ABOUT_PINS = ("packages.requirement-mismatch", "job.pin-mismatch")
RESULTS = {
    TrialEnd.IMPORTS_FAIL: "After {}, the job's imports still fail. They got furthest with these.",
    TrialEnd.UNTRIED: "The job could not be tried with these.",
    TrialEnd.JOB_FAILS: "After {}, the job still fails. It got furthest with these.",
    TrialEnd.IMPORTS_WORK: "In the sandbox, the job's imports worked with these.",
    TrialEnd.NEEDS_USER: "In the sandbox, the job's imports worked with these. It then stopped "
    "for a reason that no package cures.",
    TrialEnd.STEPPED: "In the sandbox, the job ran its first training step with these.",
}


def _torch_for(wish: TorchWish, usable: Optional[UsableGpus], gpus: int, host: Host) -> List[Wheel]:
    """Return the build nearest to the wish. The usual index serves where torch's own has none."""
    sources: List[Source] = [Usual(wish.usual, wish.index, wish.interpreter, host)]
    if wish.index.wheels and host.system != System.MACOS:
        sources.insert(0, Listing(wish.index, wish.interpreter, host))
    needs = Needs(
        usable,
        usable.gpus[:gpus] if usable else (),
        release=wish.near,
        companions=wish.companions,
        extras=wish.extras,
    )
    on_torch = tuple(pin for pin in wish.pins if pin.name == "torch")
    ways = [needs.replace(project_pins=pins) for pins in dict.fromkeys((wish.pins, on_torch, ()))]
    if wish.extras:  # another release within the pins may have a match for all of them
        ways.insert(0, ways[0].replace(companions=(*wish.companions, *wish.extras), extras=()))
    for way in ways:
        for source in sources:
            chosen = choose(source, way)
            if chosen:
                return chosen
    return []


def _plan(setup: Setup, result: str) -> Plan:
    where = f"a new environment, because {setup.why_new}" if setup.why_new else "this environment"
    summary = (
        f"Set the project up with Python {setup.python_version} and torch {setup.torch_version} "
        f"in {where}. {result}"
    )
    safety = Safety.UNSAFE if setup.risks else Safety.SAFE
    cautions = (*setup.risks, *setup.remarks)
    handover = setup.handover.replace(explains=ABOUT_PINS)
    return Plan(safety, summary.strip(), setup.steps, cautions, handover=handover, covers=COVERED)


def _first_plan(proposal: Proposal, settings: Settings) -> Plan:
    @contextlib.contextmanager
    def settle(tell: Callable[[str], None]) -> Iterator[Plan]:
        with proposal.search(tell) as setup:
            yield _plan(setup, RESULTS[setup.end].format(count(setup.trials, "trial")))

    plan = _plan(proposal.setup, "")
    tried = "the job's first step" if settings.rehearse else "the job's imports"
    text = (
        f"Before anything is changed, try {tried} with these in a sandbox. If that fails, try "
        "other versions and show the plan again. That may download up to three other builds of "
        "torch. Write the versions that work to "
        + shown_path(str(proposal.setup.handover.lock_file))
    )
    return plan.replace(steps=(*plan.steps, TryFirst(text, settle)))


def _proposal(clone: FreshClone, facts: Facts) -> Proposal:
    usable, gpus, host = facts.optional(UsableGpus), facts.get(Target).gpus, facts.get(Host)
    if gpus and not usable and (host.nvidia_card or host.wsl):
        raise NotApplicable("the right build depends on the GPU driver, and that does not work")
    return clone.propose(lambda wish: _torch_for(wish, usable, gpus, host))


def _use_earlier(earlier: Handover) -> Plan:
    text = "envdoctor has already made an environment for this project. Activate it:"
    return manual(text, str(earlier.activate)).replace(handover=earlier)


def second_environment(facts: Facts) -> Optional[Plan]:
    """Plan a new environment for a clone that cannot run with the torch that is installed."""
    clone = facts.optional(FreshClone)
    with contextlib.suppress(Unknown, NotApplicable):
        if clone and clone.has_no_environment():
            if clone.earlier:
                return _use_earlier(clone.earlier)
            return _first_plan(_proposal(clone, facts), facts.get(Settings))
    return None


def _torch_alone(finding: Finding, facts: Facts) -> Optional[Plan]:
    install = torch_build.install_build
    with contextlib.suppress(Unknown, NotApplicable):
        return install.function(finding, *facts.arguments(install.needs))
    return None


@fix("torch.missing")
def set_up_project(finding: Finding, clone: FreshClone, settings: Settings, facts: Facts) -> Plan:
    if clone.earlier:
        return _use_earlier(clone.earlier)
    alone = None
    try:
        alone = _torch_alone(finding, facts) if clone.needs_only_torch() else None
        locked = facts.get(torch_build.Environment).locked("torch") if alone else ()
        # Only a rehearsal can show that the job needs another torch than that.
        if alone and (locked or (alone.automatic and not settings.rehearse)):
            return alone
        return _first_plan(_proposal(clone, facts), settings)
    except Unknown as reason:
        # A plan, or the next fix would install torch alone and leave the rest of the project.
        text = f"envdoctor cannot set this project up: {reason}."
        return alone or manual(text).replace(covers=COVERED)
