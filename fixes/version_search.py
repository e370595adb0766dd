"""Plans the changes of packages that the search has tried, or says why there are none."""

import contextlib
from typing import Optional, Sequence

from envdoctor.model.cure import Cure, SearchForVersions, VersionChange, VersionSearch
from envdoctor.model.findings import Safety
from envdoctor.model.job import SourceReading
from envdoctor.model.package_faults import FaultKind, PackageFault, PackageFaults
from envdoctor.model.requirements import ProjectRequirements
from envdoctor.model.settings import Settings
from envdoctor.model.text import Files
from envdoctor.model.units import count
from envdoctor.plugin import Facts, Finding, Instruction, Plan, Unknown, fix, manual, safe

from .fresh_clone import second_environment
from .torch_alias import alias_plan
from .torch_build import Environment

MOST_CHANGES_TO_AVOID_AN_ALIAS = 2
ONLY_TORCH = (
    "The job imports no library but torch, so there are no other versions to try. Look at the line "
    "of your code that fails."
)
SUPPLY_IT_FIRST = (
    "A file or folder that the job needs is missing, which may be the cause. Supply it, and run "
    "this command again."
)


def _fault_of(finding: Finding, faults: PackageFaults) -> Optional[PackageFault]:
    """Return the fault that a finding reports. Other checks name a package as their subject."""
    for fault in faults.faults:
        if finding.subject in (fault.subject, fault.what):
            return fault
    subject = finding.subject or "torch"
    return next((f for f in faults.faults if subject in (p.name for p in f.parties)), None)


def _may_have_cure(fault: PackageFault, project: Optional[ProjectRequirements]) -> bool:
    from envdoctor.knowledge.system_libraries import wheel_without

    if fault.kind == FaultKind.SYSTEM_LIBRARY:
        return bool(fault.asker and wheel_without(fault.asker.name, fault.what))
    if fault.is_absent:
        return bool(fault.supplier or fault.asker or (project and project.requirements))
    if fault.asker and fault.asker.name == "torch" and fault.lacker:
        return fault.lacker.name != "torch"
    return any(party.name != "torch" for party in fault.parties)


def _summary(cure: Cure, rehearsed: bool) -> str:
    chosen = ", and ".join(str(each) for each in cure.changes if each.chosen or not each.after)
    others = sum(1 for each in cure.changes if each.after and not each.chosen)
    needed = f", with {count(others, 'package')} that this needs" if others else ""
    if not cure.is_whole:
        result = "the job got further with these, but then met another error"
    elif rehearsed:
        result = "the job ran its first training step with these"
    else:
        result = "the job's imports worked with these"
    return f"{chosen[0].upper()}{chosen[1:]}{needed}. In the sandbox, {result}."


def _to_make_it_last(changes: Sequence[VersionChange]) -> Instruction:
    lines = (f"+{each.name}=={each.after}" for each in changes if each.chosen and each.after)
    return Instruction(
        "To make this last, add to the project's requirements:", diff="\n".join(lines)
    )


def _without_cure(finding: Finding, fault: PackageFault, cure: Cure) -> Optional[Plan]:
    if fault.is_absent and not fault.supplier:
        return None  # the finding's remedy holds the guess
    text = f"envdoctor cannot cure this: {cure.obstacle}."
    if cure.only_source:
        untried = (
            f"Some releases of {cure.only_source[0]} have no wheel, and were not tried. Building "
            "one runs its code. To allow that, add --unsafe to this command."
        )
        return Plan(Safety.UNSAFE, text, cautions=(untried,))
    return manual(text, *finding.commands[:1] if fault.is_absent else ())


@fix(
    "packages.missing",
    "packages.incompatible",
    "packages.system-library",
    "packages.companion-mismatch",
    "torch.import-fails",
    "job.unexplained",
)
def search_for_versions(
    finding: Finding,
    faults: PackageFaults,
    project: Optional[ProjectRequirements],
    settings: Settings,
    facts: Facts,
) -> Optional[Plan]:
    fault, source = _fault_of(finding, faults), facts.optional(SourceReading)
    if fault and not fault.is_certain and source and source.lacks_an_input:
        return manual(SUPPLY_IT_FIRST)
    if not fault or not _may_have_cure(fault, project):
        if fault and settings.searches and not fault.is_certain:
            return second_environment(facts) or manual(ONLY_TORCH)
        return second_environment(facts) if fault and not fault.is_absent else None
    if not settings.searches:
        unsourced = fault.is_absent and not fault.supplier
        return None if unsourced else safe("Search for versions that work.", SearchForVersions())
    if any(each.is_absent and each.top_module == "torch" for each in faults.faults):
        raise Unknown("torch has to be installed first, because the other packages must suit it")
    cure = facts.get(VersionSearch).cure()
    if not cure.changes or fault.subject in cure.uncured:
        plan = alias_plan(fault, facts.get(Files))
        if not plan and (fault.supplier or not fault.is_absent) and not cure.only_source:
            plan = second_environment(facts)
        return plan or _without_cure(finding, fault, cure)
    if cure.cautions or len(cure.changes) > MOST_CHANGES_TO_AVOID_AN_ALIAS:
        with contextlib.suppress(Unknown):
            alias = alias_plan(fault, facts.get(Files))
            if alias:
                return alias
    safety = Safety.UNSAFE if cure.cautions else Safety.SAFE
    steps = (*cure.steps, _to_make_it_last(cure.changes))
    plan = Plan(safety, _summary(cure, settings.rehearse), steps, cure.cautions)
    return facts.get(Environment).with_lock_file(plan)
