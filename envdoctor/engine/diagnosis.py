"""Runs the checks, orders their findings, and asks the fixes for plans."""

from typing import Callable, Dict, Iterator, List, Optional, Sequence, Tuple

from msgspec import field

from envdoctor.engine.checked import checked
from envdoctor.engine.overview import headline, overview
from envdoctor.engine.plugins import Plugins, load_plugins
from envdoctor.engine.private_text import private_text
from envdoctor.job.facts import launch
from envdoctor.model.errors import NotApplicable, Unknown, UsageError
from envdoctor.model.findings import Finding, Severity
from envdoctor.model.job import Rehearsal, SourceReading
from envdoctor.model.plans import Plan, Repair, manual
from envdoctor.model.record import Record
from envdoctor.model.report import CheckResult, Outcome, Report, Verdict
from envdoctor.model.roles import Role
from envdoctor.model.settings import Settings, Target
from envdoctor.plugin.checking import evaluate, with_remedy
from envdoctor.plugin.debug_log import timed
from envdoctor.plugin.declarations import Check, Fix, Need, Provider, matches
from envdoctor.plugin.facts import Facts
from envdoctor.probes.driver import cuda_driver, nvml
from envdoctor.probes.python import startup
from envdoctor.probes.target import find_target, launch_of
from envdoctor.process.child import end_all

Progress = Callable[[str], None]
# The order of the checks, from the hardware up. A problem lower down must be fixed first.
FAMILIES = (
    *("python", "wsl", "cuda", "windows", "torch", "packages", "toolkit"),
    *("memory", "slurm", "distributed", "workers", "job", "cluster"),
)
SLOWEST_PROBES = (startup, cuda_driver, nvml)  # they run while the plug-ins are being loaded
CLEAN_UP_SECONDS = 5  # after Ctrl-C, the time that a trial gets to remove its scratch folder


class Diagnosis(Record):
    """A report, the plans that would repair its findings, and the facts behind it."""

    report: Report
    repairs: Tuple[Repair, ...]
    facts: Facts = field(default_factory=lambda: Facts((), ()))


def quiet(text: str) -> None:
    """Show no progress."""


def target_of(settings: Settings) -> Target:
    """Return the interpreter, folder and variables that these settings ask to have examined."""
    return find_target(settings, launch_of(settings) if settings.launch else None)


def family_rank(id: str) -> int:
    """Return the place of this id's family in the order of the checks."""
    family = id.split(".")[0]
    return FAMILIES.index(family) if family in FAMILIES else len(FAMILIES)


def _selected(checks: Sequence[Check], settings: Settings) -> List[Check]:
    """Return the checks that --only and --ignore leave, in the order in which they run."""
    ids = [check.id for check in checks]
    for pattern in settings.only:  # a misspelt --only would check nothing, and report ready
        if not any(matches(id, [pattern]) for id in ids):
            import difflib

            close = difflib.get_close_matches(pattern, [*ids, *FAMILIES], n=1)
            hint = f" (did you mean {close[0]}?)" if close else ""
            raise UsageError(f"no check has the id or family {pattern!r}{hint}")
    wanted = (check for check in checks if not settings.only or matches(check.id, settings.only))
    kept = (check for check in wanted if not matches(check.id, settings.ignore))
    return sorted(kept, key=lambda check: family_rank(check.id))


def _one_result_for_each_id(results: Sequence[CheckResult]) -> Tuple[CheckResult, ...]:
    """Of checks that share an id, keep one that the verdict waits for, or else the most serious."""

    def weight(result: CheckResult) -> Tuple[bool, int]:
        return result.outcome == Outcome.UNKNOWN and not result.advisory, result.outcome.rank

    by_id: Dict[str, List[CheckResult]] = {}
    for result in results:
        by_id.setdefault(result.id, []).append(result)
    return tuple(max(alike, key=weight) for alike in by_id.values())


def _is_vague(finding: Finding) -> bool:
    """A check names its own id in symptom_of if other checks of that id know more."""
    return finding.id in finding.symptom_of


def _without_vague(findings: Sequence[Finding]) -> List[Finding]:
    """Drop each vague finding for which there is a more exact error, which gets its evidence."""
    kept = list(findings)
    for vague in filter(_is_vague, findings):
        for place, exact in enumerate(kept):
            if exact.id == vague.id and exact.severity == Severity.ERROR and not _is_vague(exact):
                evidence = tuple(dict.fromkeys((*exact.evidence, *vague.evidence[:1])))
                kept[place] = exact.replace(evidence=evidence)
                kept.remove(vague)
                break
    return kept


def root_causes_first(findings: Sequence[Finding]) -> List[Finding]:
    """Set caused_by on each symptom, and sort: causes before symptoms, then by severity."""
    ordered = sorted(_without_vague(findings), key=lambda f: f.severity.rank)
    causes: Dict[str, Tuple[str, ...]] = {}
    for finding in ordered:
        causes[finding.id] = causes.get(finding.id, ()) + finding.symptom_of
    errors = [finding.id for finding in ordered if finding.severity == Severity.ERROR]

    def root(id: str, seen: Tuple[str, ...]) -> str:
        found = (other for other in errors if other not in seen and matches(other, causes[id]))
        cause = next(found, None)
        return root(cause, (*seen, cause)) if cause else id

    roots = {finding.id: root(finding.id, (finding.id,)) for finding in ordered}
    linked = [f if roots[f.id] == f.id else f.replace(caused_by=roots[f.id]) for f in ordered]
    return sorted(linked, key=lambda finding: finding.caused_by is not None)


def _needs_plan(finding: Finding) -> bool:
    return finding.severity != Severity.NOTE and not finding.caused_by


def _ask_fix(fix: Fix, finding: Finding, facts: Facts) -> Optional[Plan]:
    arguments = facts.arguments(fix.needs)
    with timed(f"fix {fix.function.__name__} for {finding.id}"):
        plan = fix.function(finding, *arguments)
        if plan and not isinstance(plan, Plan):
            raise TypeError("a fix must return safe(), unsafe(), manual() or None")
    return plan


def _repeats_fix(command: str, settings: Settings) -> bool:
    """Return whether a command would send the user of `fix` back to where they are."""
    words = command.partition(" -- ")[0].split()
    return words[:2] == ["envdoctor", "fix"] and (settings.rehearse or "--rehearse" not in words)


def _plan(finding: Finding, fixes: Sequence[Fix], facts: Facts) -> Optional[Plan]:
    """Return the first plan that a fix offers, or else the finding's remedy as a manual plan."""
    cautions: Tuple[str, ...] = ()
    for fix in (fix for fix in fixes if finding.id in fix.ids):
        try:
            plan = _ask_fix(fix, finding, facts)
        except NotApplicable:
            continue
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            why = str(error) if isinstance(error, Unknown) else f"its fix raised {error!r}"
            cautions = (f"envdoctor cannot do this for you: {why}.",)
            continue
        if plan:
            return plan
    if not finding.remedy:
        return None
    commands = [each for each in finding.commands if not _repeats_fix(each, facts.get(Settings))]
    if len(commands) < len(finding.commands):
        cautions = cautions or ("envdoctor found no way to do this for you.",)
    return manual(finding.remedy, *commands).replace(cautions=cautions)


def _progress_line(facts: Facts, found: Sequence[Finding], check: Check) -> str:
    """Say what is known so far, because the user may wait seconds for torch to be imported."""
    errors = (finding.message for finding in found if finding.severity == Severity.ERROR)
    known = next(errors, None) or headline(facts)
    family = check.id.split(".")[0]
    return f"Checking {family}. {known}" if known else f"Checking {family}"


def _run_checks(
    checks: Sequence[Check], facts: Facts, progress: Progress
) -> Tuple[List[CheckResult], List[Finding]]:
    """Return the result of each check, and all the findings, with root causes first."""
    facts.start(need for check in checks for need in check.needs)
    results: List[CheckResult] = []
    found: List[Finding] = []
    authors: Dict[Tuple[Tuple[str, str], str], Check] = {}  # several checks may share an id
    for check in checks:
        if progress is not quiet:
            progress(_progress_line(facts, found, check))
        run = evaluate(check, facts)
        results.append(CheckResult(check.id, run.outcome, run.reason, check.advisory))
        found += run.findings
        authors.update(((finding.key, finding.message), check) for finding in run.findings)
    ordered = root_causes_first(found)
    return results, [with_remedy(f, authors[f.key, f.message], facts) for f in ordered]


def _unless_job_stopped(report: Report, checks: Sequence[Check], facts: Facts) -> Report:
    """Make the verdict unknown if a rehearsal failed, and no selected check has reported why."""
    seen = facts.gathered(Rehearsal)
    if report.verdict != Verdict.READY or not (seen and (seen.own_error or seen.halted)):
        return report
    how = seen.own_error.text if seen.own_error else "its workers would not work"
    reason = f"the job stopped before its first training step: {how}"
    ids = [check.id for check in checks if check.role == Role.OWN_ERROR]
    results = (
        CheckResult(c.id, Outcome.UNKNOWN, reason) if c.id in ids else c for c in report.checks
    )
    return report.replace(checks=tuple(results))


def judge(facts: Facts, plugins: Plugins, progress: Progress = quiet) -> Diagnosis:
    """Run the selected checks on these facts, and plan a repair for each root cause."""
    settings = facts.get(Settings)
    checks = _selected(plugins.checks, settings)
    results, found = _run_checks(checks, facts, progress)
    if not plugins.whole and any(map(_needs_plan, found)):
        plugins = load_plugins()
    findings: List[Finding] = []
    repairs: List[Repair] = []
    for finding in found:
        # Making a plan may take minutes, which is wasted if an earlier plan takes its place.
        is_covered = any(matches(finding.id, each.plan.covers) for each in repairs)
        is_planned = _needs_plan(finding) and not is_covered
        plan = _plan(finding, plugins.fixes, facts) if is_planned else None
        if plan:
            finding = finding.replace(fix=plan.safety, automatic=plan.automatic)
            repairs.append(Repair(finding, plan))
        findings.append(finding)
    target, source = facts.get(Target), facts.at_hand(SourceReading)
    report = Report(
        python=target.python,
        findings=tuple(findings),
        checks=_one_result_for_each_id([*plugins.broken.values(), *results]),
        overview=overview(facts),
        strict=settings.strict,
        passed_over=(*settings.passed_over, *target.passed_over),
        private=private_text(facts),
        checked=checked(facts),
        fatal_source=bool(source and source.here.fatal),
    )
    return Diagnosis(_unless_job_stopped(report, checks, facts), tuple(repairs), facts)


def _all_providers(for_job: bool) -> Iterator[Provider]:
    """The lazy plug-ins are loaded only if the caller reads past the others."""
    yield from load_plugins(whole=False, for_job=for_job).providers
    yield from load_plugins(whole=True).providers


def diagnose(
    settings: Settings,
    progress: Progress = quiet,
    known: Sequence[object] = (),
    list_skipped: bool = True,
) -> Diagnosis:
    """Examine this machine. The facts in known are taken as given, and are not probed.

    Without list_skipped and without a job, the checks that need one are not even loaded.
    """
    for_job = list_skipped or bool(settings.launch or settings.rehearse or settings.only or known)
    given = [settings, target_of(settings), *known]
    facts = Facts((launch, *SLOWEST_PROBES), given, lambda: _all_providers(for_job))
    try:
        if not settings.only and not settings.ignore:
            facts.start(Need(probe.fact, optional=False) for probe in SLOWEST_PROBES)
        diagnosis = judge(facts, load_plugins(whole=False, for_job=for_job), progress)
        facts.wait()
    except BaseException:
        end_all()
        facts.wait(CLEAN_UP_SECONDS)
        raise
    if facts.any_abandoned:  # its thread cannot be stopped, but the programs that it started can
        end_all()
    if any(repair.plan.automatic for repair in diagnosis.repairs):
        from envdoctor.engine.ineffective import without_ineffective

        return without_ineffective(diagnosis)
    return diagnosis
