"""Carries out a plan whole or not at all, and takes a run back."""

import contextlib
import itertools
from typing import Callable, Iterator, List, Optional, Sequence

from envdoctor.apply.base import Change
from envdoctor.apply.journal import Journal, Line
from envdoctor.model.errors import StepFailed
from envdoctor.model.plans import Plan
from envdoctor.model.report import Reverted

Progress = Callable[[str], None]


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise StepFailed(f"{where}{error.strerror or error}") from error


def _do(step: Change, finding: str, first: int, journal: Journal, progress: Progress) -> None:
    number = len(journal.lines)
    progress(step.preview().description)
    place = journal.workplace(number, progress)
    try:
        line = Line(number, first, finding, step.prepare(place))
        journal.lines.append(line)
        journal.save()
    except BaseException:  # nothing has changed yet
        del journal.lines[number:]
        journal.clear(number)
        raise
    step.perform(line.trace, place)
    line.state = "done"
    journal.save()
    line.trace.tidy(place)


def carry_out(plan: Plan, finding: str, journal: Journal, progress: Progress) -> None:
    """Raises StepFailed, or whatever interrupted it, after taking back the steps already made."""
    first = len(journal.lines)
    try:
        with _explained():
            for step in plan.steps:
                if isinstance(step, Change):
                    _do(step, finding, first, journal, progress)
    except BaseException as error:
        stuck = [r.problem for r in revert(journal, journal.lines[first:], progress) if r.problem]
        if isinstance(error, StepFailed):
            left = f"Run `envdoctor undo`: {stuck[0]}" if stuck else "Nothing was changed"
            raise StepFailed(f"{str(error).rstrip('.')}. {left}.") from error
        raise


def _in_undo_order(lines: Sequence[Line]) -> Iterator[Line]:
    for _, plan in itertools.groupby(reversed(lines), lambda line: line.plan):
        yield from sorted(plan, key=lambda line: line.trace.goes_last)


def loss(journal: Journal, line: Line) -> Optional[str]:
    return line.trace.loss(journal.workplace(line.number, lambda text: None))


def revert(journal: Journal, lines: Sequence[Line], progress: Progress) -> List[Reverted]:
    """A step that cannot be undone is reported and stays in the journal; the others go on."""
    results = []
    for line in _in_undo_order(lines):
        problem, state = None, line.state
        try:
            with _explained():
                lost = loss(journal, line)
                if lost:
                    raise StepFailed(lost)
                line.state = "undoing"
                with contextlib.suppress(OSError):  # on a full disk, reverting may make the room
                    journal.save()
                line.trace.revert(journal.workplace(line.number, progress), state == "done")
                line.state = "undone"
                journal.save()
                journal.clear(line.number)
        except StepFailed as error:
            problem = str(error)
        results.append(Reverted(line.finding, line.trace.describe(), problem))
    return results
