"""Judges how a trial ended: whether another environment could take the job any further."""

import ast
import re
from typing import Optional, Tuple

from envdoctor.clone.ideas import Candidate
from envdoctor.clone.project import Project
from envdoctor.model.clone import TrialEnd
from envdoctor.model.job import Failure, Rehearsal
from envdoctor.model.job_errors import OwnFault
from envdoctor.model.record import Record
from envdoctor.packages.cure import ABOUT_THE_MACHINE
from envdoctor.packages.project_layout import source_text
from envdoctor.packages.trials import NOWHERE, Attempt

USERS_PART = (OwnFault.FILE, OwnFault.DATA, OwnFault.ARGUMENTS)
# Other errors that no version of a package cures: missing data, a login, and the lack of a GPU.
ABOUT_THE_USERS_PART = re.compile(
    r"(?i)not found|not exist|no such file|(cannot|could ?n.t|can't|could not) find|found 0 "
    r"|download|\blog ?in\b|gated|api.key|\b40[13]\b|(Connection|HTTP|URL)\w{0,20}Error"
    r"|not compiled with CUDA|CUDA (is )?(not |un)available|no GPU|out of memory"
)
# A library may need a program or files that the user has to fetch, although its import says so.
NOT_FROM_AN_INDEX = re.compile(r"(?i)expected to find the file|missing MuJoCo|ROM is missing")
ABOUT_A_GPU = re.compile(r"(?i)gpu|cuda|nvidia")
# A library may also fail to find what only its other releases have, as gym does with Pendulum-v1.
ABOUT_A_RELEASE = re.compile(r"(?i)valid versions|version.{0,40}(not|n't) (found|exist)|regist")


class Tried(Record):
    """A candidate, and what became of the job in it."""

    candidate: Candidate
    attempt: Attempt
    end: TrialEnd
    error: str = ""
    handled: Tuple[str, ...] = ()  # the errors that the job was handling when it failed

    @property
    def progress(self) -> Tuple[object, ...]:
        return self.end.rank, self.attempt.reach

    @property
    def is_vague(self) -> bool:
        """Whether its error may as well be a mistake in the job, which no version cures."""
        return not any(fault.is_certain for fault in self.attempt.faults)

    @property
    def is_final(self) -> bool:
        """Whether no other environment could take the job further."""
        return self.end not in (TrialEnd.IMPORTS_FAIL, TrialEnd.JOB_FAILS)


def _is_deliberate(failure: Failure) -> bool:
    """Return whether a raise or an assert of the project's own refused something but a version."""
    if not failure.errors or re.search(r"(?i)version|install", failure.text):
        return False
    frames = failure.errors[0].frames
    if not frames or not frames[-1].own:
        return False
    try:
        nodes = ast.walk(ast.parse(source_text(frames[-1].file)))
    except (SyntaxError, ValueError, RecursionError):
        return False
    raises = (node for node in nodes if isinstance(node, (ast.Raise, ast.Assert)))
    return any(
        node.lineno <= frames[-1].line <= (node.end_lineno or 0)
        and "__version__" not in ast.dump(node)
        and isinstance(node, ast.Assert) == (failure.errors[0].type == "AssertionError")
        for node in raises
    )


def _end(attempt: Attempt, seen: Optional[Rehearsal], project: Project) -> TrialEnd:
    if attempt.works:
        return TrialEnd.STEPPED if seen else TrialEnd.IMPORTS_WORK
    if attempt.imports.failed or attempt.reach == NOWHERE:
        return TrialEnd.IMPORTS_FAIL
    error = seen.own_error if seen else None
    if any(NOT_FROM_AN_INDEX.search(fault.error) for fault in attempt.faults):
        return TrialEnd.NEEDS_USER
    if any(fault.is_certain and not fault.is_misspelling for fault in attempt.faults):
        return TrialEnd.JOB_FAILS
    if not error or error.fault in USERS_PART or _is_deliberate(error):
        return TrialEnd.NEEDS_USER
    # A fault has the error behind any wrapper, such as Hydra's.
    said = " ".join((error.text, *(fault.error for fault in attempt.faults)))
    text = " ".join((said, *error.evidence))
    if ABOUT_A_RELEASE.search(said) and any(fault.lacker for fault in attempt.faults):
        return TrialEnd.JOB_FAILS
    if project.lacks_an_input or (not project.target.gpus and ABOUT_A_GPU.search(said)):
        return TrialEnd.NEEDS_USER
    no_cure = ABOUT_THE_USERS_PART.search(text) or re.search(ABOUT_THE_MACHINE, text)
    return TrialEnd.NEEDS_USER if no_cure else TrialEnd.JOB_FAILS


def judged(
    candidate: Candidate, attempt: Attempt, seen: Optional[Rehearsal], project: Project
) -> Tried:
    failure = seen.own_error if seen else None
    errors = [fault.error for fault in attempt.faults]
    if seen:
        errors.append(failure.text if failure else seen.unfinished or "")
    handled = tuple(each.headline for each in failure.errors[1:]) if failure else ()
    return Tried(candidate, attempt, _end(attempt, seen, project), next(iter(errors), ""), handled)


def in_light_of(before: Tried, tried: Tried) -> Tried:
    """Correct how far a trial got, where the line of its error is misleading."""
    if before.error in tried.handled:  # it failed as before, and then its handler failed too
        return tried.replace(attempt=tried.attempt.replace(reach=before.attempt.reach[:-1]))
    # Supplying what was absent is progress, even if the next error is on an earlier line.
    absent = [fault for fault in before.attempt.faults if fault.is_absent]
    only_adds = before.candidate.key < tried.candidate.key
    is_supplied = absent and only_adds and not any(map(tried.attempt.still_has, absent))
    if is_supplied and tried.end == before.end and tried.progress <= before.progress:
        return tried.replace(attempt=tried.attempt.replace(reach=(*before.attempt.reach, 0)))
    return tried
