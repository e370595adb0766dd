"""Applies plans, runs the checks again, and reports how each plan turned out."""

import contextlib
import itertools
import os
from pathlib import Path
from typing import Callable, Dict, Iterator, List, Optional, Sequence, Set, Tuple

from envdoctor.apply.base import Change
from envdoctor.apply.execute import carry_out, mend
from envdoctor.apply.files import EditFile
from envdoctor.apply.guards import interrupted_by_hang_up
from envdoctor.apply.journal import Journal, load, locked, new_journal, runs
from envdoctor.apply.packages import ChangePackages
from envdoctor.apply.requirements import name_of
from envdoctor.bench.workflow import bench_after_fix
from envdoctor.engine.diagnosis import Diagnosis, Progress, diagnose, quiet, target_of
from envdoctor.engine.ineffective import remember, without_ineffective
from envdoctor.model.errors import StepFailed, Unknown, UsageError
from envdoctor.model.findings import Finding, Safety, Severity
from envdoctor.model.plans import FixStatus, Handover, Plan, Repair, TryFirst, safe
from envdoctor.model.python import Packages, TorchBuild, python_name
from envdoctor.model.report import FixReport, Reach, Report, Verdict
from envdoctor.model.settings import ProgressLine, Settings
from envdoctor.model.units import numbers
from envdoctor.plugin.declarations import matches

Key = Tuple[str, str]
# A callback that shows the plans and returns those that the user agreed to.
Consent = Callable[[Sequence[Repair]], Sequence[Repair]]
# One fix can reveal another fault. For example, correcting the loader path can show that the driver
# cannot run the installed torch.
MAX_ROUNDS = 8
OLDEST_BENCHMARKED = (1, 7)


def _hidden_installs(plan: Plan, packages: Packages) -> Iterator[str]:
    """Yield a reason for each package that the plan installed, and that Python does not import."""
    for step in plan.steps:
        if not isinstance(step, ChangePackages) or step.remove:
            continue
        changed = Path(os.path.realpath(step.installer.folder))
        for name in map(python_name, map(name_of, step.requirements)):
            used = packages.installed.get(name)
            if used and changed not in Path(os.path.realpath(used.record)).parents:
                yield (
                    f"Python imports {name} {used.version} from {os.path.dirname(used.record)}, "
                    f"and not the copy that was installed in {changed}"
                )


def _still_fails(plan: Plan, left: Finding, after: Diagnosis) -> str:
    """Return why a plan did not help, as far as that is known."""
    hidden = next(_hidden_installs(plan, after.facts.optional(Packages) or Packages()), None)
    evidence = "".join(f" ({line})" for line in left.evidence[:1])
    return f"the check still fails: {hidden or left.message.rstrip('.') + evidence}"


def _outcome(repair: Repair, before: Report, diagnosis: Diagnosis) -> Repair:
    """Return the repair with its status, judged from the reports before and after it ran."""
    finding, after = repair.finding, diagnosis.report
    if repair.plan.restart:
        return repair.replace(
            status=FixStatus.PENDING_RESTART, reason=f"it takes effect {repair.plan.waits_for}"
        )
    # The check may also fail as before, and no longer be able to say what it fails on.
    keys = {finding.key} | ({(finding.id, "")} - {old.key for old in before.findings})
    for left in after.findings:
        if left.key in keys and left.severity != Severity.NOTE:
            reason = _still_fails(repair.plan, left, diagnosis)
            return repair.replace(status=FixStatus.INEFFECTIVE, reason=reason)
    for check in after.unanswered:
        if check.id == finding.id and check not in before.unanswered:
            return repair.replace(
                status=FixStatus.INEFFECTIVE, reason=f"cannot be checked: {check.reason}"
            )
    known = {old.id for old in before.findings}
    for new in after.findings:
        swapped = finding.id.startswith("torch.") and new.id.startswith("torch.")
        if swapped and new.severity == Severity.ERROR and new.id not in known:
            reason = f"the new build fails: {new.id} ({new.message.rstrip('.')})"
            return repair.replace(status=FixStatus.INEFFECTIVE, reason=reason)
    return repair.replace(status=FixStatus.VERIFIED)


def _overlap(one: str, other: str) -> bool:
    """Return whether two paths are the same, or nested as site-packages is in a conda prefix."""
    shorter, longer = sorted((one + os.sep, other + os.sep), key=len)
    return longer.startswith(shorter)


def _apply(repairs: Sequence[Repair], journal: Journal, progress: Progress) -> List[Repair]:
    """Apply the repairs, and return those that were tried.

    A repair waits for the next round if an earlier one in this round touched the same file.
    """
    tried: List[Repair] = []
    failures: Dict[Plan, str] = {}
    touched: Set[str] = set()
    for repair in repairs:
        plan = repair.plan
        if not any(plan == earlier.plan for earlier in tried):  # One plan can fix several findings.
            touches = {p for step in plan.steps if isinstance(step, Change) for p in step.touches()}
            if any(_overlap(one, other) for one in touches for other in touched):
                continue
            touched |= touches
            try:
                carry_out(plan, repair.finding.id, journal, progress)
            except StepFailed as error:
                failures[plan] = str(error)
        failed = plan in failures
        tried.append(
            repair.replace(status=FixStatus.FAILED, reason=failures[plan]) if failed else repair
        )
    return tried


def _skipped(repair: Repair) -> Repair:
    reasons = {
        Safety.MANUAL: "you have to do this yourself",
        Safety.UNSAFE: "it changes results or pinned versions, so it needs your yes or --unsafe",
        Safety.SAFE: "you did not agree to it",
    }
    return repair.replace(
        status=FixStatus.SKIPPED,
        reason=reasons[repair.plan.safety if repair.plan.automatic else Safety.MANUAL],
    )


def _without_covered(diagnosis: Diagnosis) -> Diagnosis:
    """Make each finding that another's plan covers a symptom of that one, with no plan."""
    cover = next((repair for repair in diagnosis.repairs if repair.plan.covers), None)
    if not cover:
        return diagnosis
    ids, cause = cover.plan.covers, cover.finding.id
    findings = (
        each.replace(caused_by=cause) if matches(each.id, ids) and each != cover.finding else each
        for each in diagnosis.report.findings
    )
    repairs = (r for r in diagnosis.repairs if r is cover or not matches(r.finding.id, ids))
    report = diagnosis.report.replace(findings=tuple(findings))
    return diagnosis.replace(report=report, repairs=tuple(repairs))


def _diagnosed(settings: Settings, progress: Progress) -> Diagnosis:
    return _without_covered(diagnose(settings, progress, [ProgressLine(progress)]))


def _examined(
    settings: Settings, progress: Progress
) -> Tuple[Diagnosis, Settings, Optional[Handover]]:
    """Diagnose the job, in the environment that an earlier run made for it if there is one."""
    diagnosis = _diagnosed(settings, progress)
    made = (repair.plan.handover for repair in diagnosis.repairs if not repair.plan.automatic)
    handover = next(filter(None, made), None)
    if handover:
        settings = settings.replace(python=handover.python, sets_up=False)
        diagnosis = _diagnosed(settings, progress)
    return diagnosis, settings, handover


def preview(settings: Settings, progress: Progress) -> FixReport:
    """Return the plans, and change nothing."""
    diagnosis, _, handover = _examined(settings, progress)
    return FixReport(diagnosis.report, diagnosis.repairs, handover=handover)


def _terms(plan: Plan) -> Tuple[object, ...]:
    """Return what the user agrees to, in a plan that sets up an environment."""
    return (
        plan.safety,
        plan.cautions,
        plan.handover and (plan.handover.python, plan.handover.packages),
    )


class _Rounds:
    """Diagnoses, asks and applies, until no plan is left."""

    def __init__(
        self,
        settings: Settings,
        consent: Consent,
        progress: Progress,
        tell: Progress,
        journal: Journal,
    ) -> None:
        self._consent, self._progress, self._tell, self._journal = consent, progress, tell, journal
        self._settled: Dict[Key, Repair] = {}
        self._agreed: Dict[Tuple[Key, str], bool] = {}
        self.diagnosis, self.settings, self.handover = _examined(settings, progress)

    def _agreed_to(self, repairs: Sequence[Repair]) -> List[Repair]:
        def question(repair: Repair) -> Tuple[Key, str]:
            return repair.finding.key, repair.plan.safety

        unasked = [r for r in repairs if r.plan.automatic and question(r) not in self._agreed]
        if unasked:
            yes = self._consent(unasked)
            self._agreed.update((question(repair), repair in yes) for repair in unasked)
        return [repair for repair in repairs if self._agreed.get(question(repair))]

    def _after_trials(self, repair: Repair, stack: contextlib.ExitStack) -> Optional[Repair]:
        """Run the trials that a plan begins with. If they change the plan, ask again."""
        trials = next((step for step in repair.plan.steps if isinstance(step, TryFirst)), None)
        if not trials:
            return repair
        try:
            with interrupted_by_hang_up():
                final = repair.replace(plan=stack.enter_context(trials.settle(self._tell)))
        except (Unknown, OSError) as error:
            reason = f"{str(error).rstrip('.')}. Nothing was changed."
            self._settled[repair.finding.key] = repair.replace(
                status=FixStatus.FAILED, reason=reason
            )
            return None
        if _terms(final.plan) == _terms(repair.plan) or self._consent([final]):
            return final
        self._settled[repair.finding.key] = _skipped(final)
        return None

    def _round(self) -> bool:
        """Return whether anything was tried."""
        before = self.diagnosis
        agreed = self._agreed_to([r for r in before.repairs if r.finding.key not in self._settled])
        with contextlib.ExitStack() as stack:
            final = [self._after_trials(repair, stack) for repair in agreed]
            tried = _apply(list(filter(None, final)), self._journal, self._progress)
        if not tried:
            return False
        for done in tried:
            if done.plan.handover and done.status != FixStatus.FAILED:
                self.handover = done.plan.handover
                self.settings = self.settings.replace(sets_up=False)
                if self.handover.activate:
                    self.settings = self.settings.replace(python=self.handover.python)
        after = _diagnosed(self.settings, self._progress)
        for done in tried:
            if done.status != FixStatus.FAILED:
                done = _outcome(done, before.report, after)
            if done.status == FixStatus.INEFFECTIVE:
                remember(done, before, after)
            self._settled[done.finding.key] = done
        self.diagnosis = without_ineffective(after)
        return True

    def _write_lock_file(self, handover: Handover, path: str) -> bool:
        """Write it last, since later rounds may have changed packages, and only if they work."""
        checked, packages = self.diagnosis.report.checked, self.diagnosis.facts.optional(Packages)
        works = handover.imports_work or (checked and checked.reach != Reach.MACHINE)
        if not works or not packages:
            return False
        text = handover.lock_text({name: each.version for name, each in packages.installed.items()})
        finding = next(r.finding.id for r in self._settled.values() if r.plan.handover == handover)
        try:
            plan = safe("Write the lock file.", EditFile(path, None, text.encode(errors="replace")))
            carry_out(plan, finding, self._journal, self._progress)
        except StepFailed as error:
            self._tell(f"The lock file could not be written: {error}")
            return False
        return True

    @property
    def can_benchmark(self) -> bool:
        """False if the project was set up with a torch that is too old for the benchmark."""
        build = self.diagnosis.facts.optional(TorchBuild) if self.handover else None
        return not build or numbers(build.release) >= OLDEST_BENCHMARKED

    def run(self) -> Tuple[Repair, ...]:
        """Return the outcome of each repair."""
        for _ in range(MAX_ROUNDS):
            if not self._round():
                break
        handover = self.handover
        if (
            handover
            and handover.lock_file
            and not self._write_lock_file(handover, handover.lock_file)
        ):
            self.handover = handover.replace(lock_file=None)
        left = [_skipped(r) for r in self.diagnosis.repairs if r.finding.key not in self._settled]
        return (*self._settled.values(), *left)


def _without_advice_on_pins(report: Report, handover: Handover) -> Report:
    """After a set-up, installing what the project pins would break the environment again."""
    remedy = "Leave the environment as it is. The plan gives the reason for each difference."
    findings = (
        each.replace(remedy=remedy, commands=()) if each.id in handover.explains else each
        for each in report.findings
    )
    return report.replace(findings=tuple(findings))


def _recover_interrupted_run(python: str, progress: Progress, tell: Progress) -> None:
    """Undo any unfinished plan from this environment's latest run.

    No earlier run can be unfinished, because every run starts by calling this function.
    """
    with contextlib.suppress(UsageError):  # `envdoctor undo` reports unreadable journals.
        journals = (journal for journal in map(load, reversed(runs())) if journal.python == python)
        for journal in itertools.islice(journals, 1):
            run, steps = journal.run, mend(journal, progress)
            problems = [step.problem for step in steps if step.problem]
            if problems:
                tell(f"Run {run} was cut short, and cannot be taken back: {problems[0]}.")
            elif steps:
                tell(f"Run {run} was cut short. Its unfinished plan has been taken back.")


@contextlib.contextmanager
def _explaining_interruption(journal: Journal, tell: Progress) -> Iterator[None]:
    """Tell the user whether anything was changed if they press Ctrl-C inside this block."""
    try:
        yield
    except KeyboardInterrupt:
        tell(
            "The fixes that were finished stay. `envdoctor undo` takes them back."
            if journal.pending
            else "Nothing was changed."
        )
        raise


def repair(
    settings: Settings,
    consent: Consent,
    progress: Progress,
    run_bench: bool,
    tell: Progress = quiet,
) -> FixReport:
    """Apply the plans that the user agrees to. tell prints lines that must stay on the screen."""
    with contextlib.ExitStack() as lock:
        lock.enter_context(locked())
        journal = new_journal(target_of(settings).python)
        _recover_interrupted_run(journal.python, progress, tell)
        with _explaining_interruption(journal, tell):
            rounds = _Rounds(settings, consent, progress, tell, journal)
            repairs = rounds.run()
            report = rounds.diagnosis.report
            if rounds.handover and rounds.handover.lock_file:
                report = _without_advice_on_pins(report, rounds.handover)
            lock.close()
            proves = run_bench and report.verdict != Verdict.BLOCKED and rounds.can_benchmark
            bench = bench_after_fix(rounds.settings, progress) if proves else None
    if bench:
        findings = (*report.findings, *bench.report.findings)
        ordered = sorted(findings, key=lambda finding: finding.severity.rank)
        unanswered = bench.report.unanswered
        answered = (c for c in report.checks if c.id not in {each.id for each in unanswered})
        report = report.replace(findings=tuple(ordered), checks=(*answered, *unanswered))
    return FixReport(
        report, repairs, bench, journal.run if journal.pending else None, rounds.handover
    )
