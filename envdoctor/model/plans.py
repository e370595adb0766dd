"""Plans: the changes that a fix proposes, and the result of applying them."""

from typing import Any, Callable, ContextManager, Dict, Mapping, Optional, Tuple

from msgspec import to_builtins

from envdoctor.model.findings import Finding, Safety
from envdoctor.model.record import Name, Record


class Preview(Record):
    """How a step is shown to the user before it is carried out."""

    kind: str
    description: str
    diff: Optional[str] = None
    command: Optional[str] = None
    download_bytes: Optional[int] = None


class Step(Record):
    """One part of a plan. The kinds that change the machine are in envdoctor.apply."""

    def preview(self) -> Preview:
        raise NotImplementedError

    def shared_preview(self) -> Preview:
        """Return the preview for a shared report, which must not quote the user's files."""
        return self.preview()


class Instruction(Step):
    """Something that only a person can do."""

    text: str
    command: Optional[str] = None
    diff: Optional[str] = None

    def preview(self) -> Preview:
        return Preview("instruction", self.text, self.diff, self.command)


class Handover(Record):
    """The environment in which the job is checked and trained, once a plan has been applied."""

    python: str
    activate: Optional[str] = None  # the line for the user's shell. None if it is the examined one
    packages: Tuple[str, ...] = ()  # the requirements that the plan installs
    imports_work: bool = False  # the job's imports have been tried with them, and worked
    lock_file: Optional[str] = None
    # Returns that file's text, given the version of each package that is installed in the end.
    lock_text: Callable[[Mapping[str, str]], str] = lambda versions: ""
    explains: Tuple[str, ...] = ()  # the ids of findings about differences that the plan chose
    NOT_SHOWN = ("packages",)  # an address may hold a login


class TryFirst(Step):
    """Stands for trials that need large downloads, so that they wait for the user's consent.

    settle(tell) runs them, and gives the plan that is applied in this one's place.
    """

    text: str
    settle: Callable[[Callable[[str], None]], ContextManager["Plan"]]

    def preview(self) -> Preview:
        return Preview("search", self.text)


class Plan(Record):
    """The steps that would repair one finding."""

    safety: Safety
    summary: str
    steps: Tuple[Step, ...] = ()
    cautions: Tuple[str, ...] = ()  # what to know before agreeing
    restart: bool = False  # it takes effect only later, when waits_for says
    waits_for: str = "in a new terminal"
    handover: Optional[Handover] = None
    covers: Tuple[str, ...] = ()  # the ids of other findings, which are judged again after it

    @property
    def automatic(self) -> bool:
        """Whether there is anything in it for envdoctor to carry out."""
        return not all(isinstance(step, Instruction) for step in self.steps)


def safe(summary: str, *steps: Step, cautions: Tuple[str, ...] = (), restart: bool = False) -> Plan:
    """Return a plan that can be undone and leaves what is trained unchanged."""
    return Plan(Safety.SAFE, summary, steps, cautions, restart)


def unsafe(summary: str, *steps: Step, cautions: Tuple[str, ...] = ()) -> Plan:
    """Return a plan that can be undone, but changes results or pinned versions."""
    return Plan(Safety.UNSAFE, summary, steps, cautions)


def manual(summary: str, *commands: str) -> Plan:
    """Return a plan that a person must carry out."""
    steps = tuple(Instruction("Run", command) for command in commands)
    return Plan(Safety.MANUAL, summary, steps or (Instruction(summary),))


class FixStatus(Name):
    """What has become of a plan."""

    PLANNED = "planned"
    VERIFIED = "verified"  # it was applied, and the check now passes
    PENDING_RESTART = "pending-restart"  # it was applied, and takes effect later
    INEFFECTIVE = "ineffective"  # it was applied, and the check still fails
    FAILED = "failed"
    SKIPPED = "skipped"


class Repair(Record):
    """A finding, the plan that repairs it, and what has become of that plan."""

    finding: Finding
    plan: Plan
    status: FixStatus = FixStatus.PLANNED
    reason: str = ""

    def to_json(self) -> Dict[str, Any]:
        return {
            "finding": self.finding.id,
            "safety": self.plan.safety,
            "summary": self.plan.summary,
            "steps": [to_builtins(step.preview()) for step in self.plan.steps],
            "cautions": list(self.plan.cautions),
            "status": self.status,
            "reason": self.reason or None,
        }
