"""Worker processes. Unless forked, they get everything by pickle, and import the script again."""

from typing import Iterator, List, Optional

from envdoctor.model.job import Handover, JobSource, Unpicklable
from envdoctor.plugin import Finding, Unknown, check, error, note, warning

ON_WINDOWS = "It works here, where workers are forked. --platform windows"


def _evidence(handover: Handover) -> List[Optional[str]]:
    method = handover.start_method
    return [
        f"{handover.what} at {handover.location}",
        "a pool pickles its tasks under every start method"
        if method == "any"
        else f"start method: {method}",
        handover.condition and f"only if {handover.condition}, which reading cannot tell",
    ]


def _what(found: Unpicklable) -> str:
    owner, _, name = found.name.rpartition(".<locals>.")
    if found.kind == "lambda":
        return f"A lambda in {owner}() has no name" if owner else "A lambda has no name"
    return (
        f"{name} is defined inside {owner}()"
        if owner
        else f"{name} is defined under the main guard"
    )


@check("workers.unpicklable")
def unpicklable(source: JobSource) -> Iterator[Finding]:
    """pickle sends a function or a class by name, and a local one has no name to import."""
    for found in source.here.unpicklable:
        binding = found.captures and found.kind != "class"
        bind = f" and bind {', '.join(found.captures)} with functools.partial" if binding else ""
        move = "Make it a function at" if found.kind == "lambda" else "Move it to"
        yield (warning if found.handover.condition else error)(
            f"{_what(found)}, so spawned workers cannot receive it.",
            evidence=[f"{found.name} is sent as {found.route}", *_evidence(found.handover)],
            remedy=f"{move} module level{bind}.",
            location=found.location,
            subject=found.subject,
        )
    reported = {found.span for found in source.here.unpicklable}
    for found in source.on_windows.unpicklable:
        if found.span not in reported:
            yield note(
                f"{_what(found)}, so workers on Windows or macOS could not receive it.",
                evidence=_evidence(found.handover),
                remedy=f"{ON_WINDOWS} has the fix.",
                location=found.location,
                subject=found.subject,
            )
    if source.here.gaps:
        raise Unknown(source.here.gaps[0])


@check("workers.no-main-guard")
def no_main_guard(source: JobSource) -> Iterator[Finding]:
    """A spawned worker imports the script again, and without a guard would start the training."""
    for found in source.here.unguarded:
        yield (warning if found.handover.condition else error)(
            "Workers start while the script is being imported, so each would run it again and "
            "fail.",
            evidence=_evidence(found.handover),
            remedy=f"Put the work from line {found.block_line} on under "
            '`if __name__ == "__main__":`. '
            "Leave outside it the definitions and the values that workers read.",
            location=found.location,
        )
    for found in () if source.here.unguarded else source.on_windows.unguarded:
        yield note(
            "The script has no main guard, so its workers would fail on Windows or macOS.",
            evidence=_evidence(found.handover),
            remedy=f"{ON_WINDOWS} says more.",
            location=found.location,
        )
    if source.here.gaps:
        raise Unknown(source.here.gaps[0])
