"""envdoctor.check() and envdoctor.gate()."""

import os
import sys
from typing import TYPE_CHECKING, Any, Dict, List, Optional, Sequence, Union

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
    rehearse: Optional[bool] = None,
    only: Words = None,
    ignore: Words = None,
    strict: Optional[bool] = None,
    timeout: Optional[float] = None,
) -> "Report":
    """Diagnose this interpreter, or another, as `envdoctor check` does. Prints nothing."""
    return _check(dict(locals()))


def _check(given: Dict[str, Any], loader: Any = None) -> "Report":
    from envdoctor.engine.diagnosis import diagnose
    from envdoctor.model.job import JobSource, Reading
    from envdoctor.model.options import settings_from
    from envdoctor.probes.project_options import with_project_options

    if given["python"] is None and not given["launch"]:
        given["python"] = sys.executable
    settings = settings_from(with_project_options(given))
    known: List[object] = []
    if loader is not None:
        from envdoctor.probes.job import joined
        from envdoctor.probes.live_loader import try_loader

        seen = try_loader(loader, settings)
        known = [seen] if settings.launch else [seen, JobSource(joined(Reading(), seen), Reading())]
    return diagnose(settings, known=known).report


def _in_worker() -> bool:
    """A spawned worker has no parent process yet while it imports the script again."""
    processes = sys.modules.get("multiprocessing.process")
    if not processes:
        return False
    return bool(
        processes.parent_process() or getattr(processes.current_process(), "_inheriting", False)
    )


def gate(
    loader: Any = None,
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

    A DataLoader is tried in one real worker, and is itself neither iterated nor changed.
    The gate neither imports torch nor initialises CUDA in this process. In a worker it does
    nothing, and returns None.
    """
    given = dict(locals())
    if _in_worker() or "ENVDOCTOR_REHEARSAL" in os.environ:
        return None
    report = _check({**given, "python": sys.executable, "rehearse": False}, loader)
    if report.verdict != "ready" or any(finding.severity != "note" for finding in report.findings):
        from envdoctor.probes.host import user_shell
        from envdoctor.render.report import fix_command, gate_lines
        from envdoctor.render.terminal import show

        command = fix_command({**given, "python": sys.executable}, user_shell())
        show(gate_lines(report, command), sys.stderr)
    if report.verdict != "ready":
        raise NotReady(report)
    return report
