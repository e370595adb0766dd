"""envdoctor.check() and envdoctor.gate()."""

import os
import sys
from typing import TYPE_CHECKING, Optional, Sequence, Union

from envdoctor.model.errors import UsageError

if TYPE_CHECKING:
    from envdoctor.model.report import Report

__all__ = ["NotReady", "UsageError", "check", "gate"]
Words = Union[str, Sequence[str], None]


class NotReady(RuntimeError):
    """Training would not start, or that could not be found out. The details are in .report."""

    def __init__(self, report: "Report") -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        if self.report.verdict == "blocked":
            return f"{self.report.findings[0].id}: {self.report.findings[0].message}"
        return "; ".join(dict.fromkeys(str(check.reason) for check in self.report.unanswered))


def check(
    *,
    python: Union[str, "os.PathLike[str]", None] = None,
    gpus: Optional[int] = None,
    vram: Optional[str] = None,
    launch: Words = None,
    platform: Optional[str] = None,
    quick: Optional[bool] = None,
    only: Words = None,
    ignore: Words = None,
    strict: Optional[bool] = None,
    timeout: Optional[float] = None,
) -> "Report":
    """Diagnose this interpreter, or another, as `envdoctor check` does. Prints nothing."""
    given = dict(locals())
    from envdoctor.engine.diagnosis import diagnose
    from envdoctor.model.options import settings_from
    from envdoctor.probes.project_options import with_project_options

    if python is None and not launch:
        given["python"] = sys.executable
    return diagnose(settings_from(with_project_options(given))).report


def _in_worker() -> bool:
    """A spawned worker has no parent process yet while it imports the script again."""
    processes = sys.modules.get("multiprocessing.process")
    if not processes:
        return False
    return bool(
        processes.parent_process() or getattr(processes.current_process(), "_inheriting", False)
    )


def gate(
    *,
    gpus: Optional[int] = None,
    vram: Optional[str] = None,
    launch: Words = None,
    platform: Optional[str] = None,
    quick: bool = True,
    only: Words = None,
    ignore: Words = None,
    strict: Optional[bool] = None,
    timeout: Optional[float] = None,
) -> Optional["Report"]:
    """Print what is wrong to stderr, and raise NotReady unless training can start.

    It neither imports torch nor initialises CUDA in this process. In a worker process it does
    nothing, and returns None.
    """
    given = dict(locals())
    if _in_worker():
        return None
    report = check(python=sys.executable, **given)
    if report.verdict != "ready" or any(finding.severity != "note" for finding in report.findings):
        from envdoctor.probes.host import user_shell
        from envdoctor.render.report import fix_command, gate_lines
        from envdoctor.render.terminal import show

        command = fix_command({**given, "python": sys.executable}, user_shell())
        show(gate_lines(report, command), sys.stderr)
    if report.verdict != "ready":
        raise NotReady(report)
    return report
