"""Checks the job's input files, its requirements and its own errors."""

import re
from typing import Iterator, Optional, Sequence, Tuple

from envdoctor.model.commands import next_command
from envdoctor.model.job import Failure, Rehearsal, SourceReading
from envdoctor.model.job_errors import OwnFault
from envdoctor.model.machine import Host
from envdoctor.model.package_faults import PackageFault, PackageFaults
from envdoctor.model.settings import Settings
from envdoctor.model.shell import Shell
from envdoctor.model.signs import LAST_RESORT
from envdoctor.plugin import (
    Finding,
    NotApplicable,
    Role,
    Sign,
    Unknown,
    check,
    error,
    note,
    warning,
)

from . import memory_signs
from . import shared_signs as shared

# If the job's error matches a pattern, and one of the findings listed for that pattern was made,
# the error is shown as a symptom of that finding.
ENVIRONMENT_CAUSES = {
    r"CUDA|NVIDIA|GPU|out of memory": ("cuda", "wsl", "torch", "memory", "job.needs-gpu"),
    r"bf16|bfloat16|tf32|\bgpu\b|_cuda_": ("job.needs-gpu", "job.precision"),
    r"": ("job.bad-argument",),  # the job does not get past its parser
    r"'torch'|libtorch": ("torch",),
    r"FileNotFoundError|No such file|exist": ("job.path-missing",),
}
OWN_REMEDIES = {
    OwnFault.CODE: "The cause is in the job's own code. Start at the line that is named above.",
    OwnFault.ARGUMENTS: "Correct the arguments in your training command, or in the job's config.",
    OwnFault.DATA: "The job's data is not what its code expects. Check what this line reads.",
    OwnFault.FILE: "Correct the path, or put the file there. A relative path starts from the "
    "folder in which you run the job.",
    OwnFault.TENSORS: "The tensors at this line do not fit together. Compare the shape, type and "
    "device of your data with those that the model expects.",
    OwnFault.INDEX: "An index or a label is out of range. Check the indexes at this line, and that "
    "labels run from 0 to one less than the number of classes.",
}


@check(
    "job.path-missing",
    advisory=True,
    log=[
        Sign(r"FileNotFoundError: (?!Could not find module)|can't open file '", LAST_RESORT),
        Sign(r"is not a valid directory|Dataset not found", LAST_RESORT),
    ],
)
def path_missing(source: SourceReading, rehearsal: Optional[Rehearsal]) -> Iterator[Finding]:
    """A file or folder that the job reads does not exist.

    Before a run, envdoctor checks the input paths in your command and your config files. It does
    not check output paths, downloads or the names of models on a hub.

    Remedy: Correct the path, or put the data there. A relative path starts from the folder in which
    you run the job.
    """
    stepped = rehearsal and rehearsal.stepped
    for missing in source.here.missing_paths:
        # If only its name says that it is an input, a job that has trained without it knows better.
        is_certain = missing.certain and (missing.opened_at or not stepped)
        yield (error if is_certain else warning)(
            f"{missing.key} is set to {missing.path}, which does not exist.",
            evidence=[f"the job opens it at {missing.opened_at}" if missing.opened_at else None],
            location=missing.location,
            subject=missing.key,
        )


def _left_to_other_checks(faults: Sequence[PackageFault]) -> bool:
    return any(fault.is_certain and not fault.is_misspelling for fault in faults)


def _causes(failure: Failure) -> Tuple[str, ...]:
    causes = (ids for text, ids in ENVIRONMENT_CAUSES.items() if re.search(text, failure.text))
    return tuple(id for ids in causes for id in ids)


@check(
    "job.own-error",
    role=Role.OWN_ERROR,
    log=[
        r"device-side assert triggered|cudaErrorAssert|thread: \[[\d,]+\] Assertion",
        r"t >= 0 && t < n_classes|srcIndex < srcSelectDimSize|cur_target >= 0 && cur_target <",
        memory_signs.ABSURD,
        r"Invalid CUDA '-*device=?(?!cuda:)[a-z]",  # YOLO takes only numbers
        r"cudnn RNN backward can only be called in training mode",
        r"environment variable \w+ expected, but not set",
        r"Expected all tensors to be on the same device",
        r"Input type \(.{1,40}\) and (weight|bias) type",
        r"can't convert (cuda|CUDA).{0,20} tensor to numpy",
        r"only dense CPU tensors can be pinned",
        r"Expected to have finished reduction in the prior iteration",
        r"error: (unrecognized arguments|the following arguments are required|argument -)",
        # The first call after an index out of range fails so, if the assert's own line is lost.
        shared.CUBLAS_WONT_START.at(0.3),
        shared.CUBLAS_WONT_ALLOCATE.at(0.3),
    ],
)
def own_error(rehearsal: Rehearsal, traced: Optional[PackageFaults]) -> Iterator[Finding]:
    """The job fails because of its own code, arguments or data, not because of the environment.

    envdoctor says this only if the error shows it: for example, a name that is not defined, an
    error that your own code raises, a missing file, or tensors whose shapes do not fit.

    A "device-side assert" usually means that a label or an index is out of range. If you run the
    job on the CPU, the error says which one. If the job tries to allocate a terabyte of memory, a
    tensor has the wrong shape.

    Remedy: Read the traceback, and start with the last line that is in your own code.
    """
    failure, faults = rehearsal.own_error, traced.faults if traced else ()
    if rehearsal.unfinished and not failure:
        raise Unknown(rehearsal.unfinished)
    if _left_to_other_checks(faults):
        return
    misspelt = any(fault.is_misspelling for fault in faults)
    if failure and not misspelt and failure.fault != OwnFault.UNPROVEN:
        found = error(
            "The job fails before its first training step.",
            evidence=[failure.text, *failure.evidence],
            remedy=OWN_REMEDIES[failure.fault],
            location=failure.location,
        )
        yield found.replace(symptom_of=_causes(failure))


@check("job.own-error", advisory=True)
def misspelling(traced: Optional[PackageFaults]) -> Iterator[Finding]:
    """The job uses a name that is one slip of the keyboard away from a library's real name.

    Remedy: Correct the spelling.
    """
    misspelt = [fault for fault in (traced.faults if traced else ()) if fault.is_misspelling]
    if not misspelt:  # that is no evidence that the job has no error of its own
        raise NotApplicable("the job is run only with --rehearse")
    for fault in misspelt:
        yield error(
            f"The job uses the name {fault.what}, which looks like a misspelling of "
            f"{fault.near_miss}.",
            evidence=[fault.error],
            remedy=f"Write {fault.near_miss} instead.",
            location=fault.location,
            subject=fault.what,
        )


@check("job.unexplained", role=Role.UNEXPLAINED)
def unexplained(
    rehearsal: Rehearsal,
    traced: Optional[PackageFaults],
    settings: Settings,
    host: Optional[Host],
) -> Iterator[Finding]:
    """The job fails, and envdoctor cannot tell whether the job or the environment is at fault.

    The error does not name a missing package, and it does not show a mistake in your code. A
    library can fail like this when it is called wrongly, and also when its version is not the one
    that the project was written for.

    Remedy: Let envdoctor try other versions of the packages in the traceback. It changes nothing
    unless you add --apply. If no version helps, look at how your code calls the library.

        envdoctor fix --rehearse -- python train.py
    """
    failure, faults = rehearsal.own_error, traced.faults if traced else ()
    if not failure or failure.fault != OwnFault.UNPROVEN:
        return
    if any(fault.is_certain for fault in faults):
        return
    library = next((fault.lacker for fault in faults if fault.lacker), None)
    if library:
        message = (
            f"The job fails inside {library}, and envdoctor cannot tell whether the job or the "
            "version is at fault."
        )
    else:
        message = (
            "The job fails before its first training step, and envdoctor cannot tell whether the "
            "job or the environment is at fault."
        )
    if failure.errors or failure.raised_in or library or not failure.evidence:
        remedy = (
            "If no other version of the packages cures it, look at how your code calls them. "
            "`envdoctor fix` tries other versions, and changes nothing without --apply."
        )
        commands = [
            (host.shell if host else Shell()).command(next_command(settings, "fix", "--rehearse"))
        ]
    else:
        remedy = "Its last output is above. Search the project for that text, to see why it stops."
        commands = []
    found = error(
        message,
        evidence=[failure.text, failure.raised_in, *failure.evidence],
        remedy=remedy,
        commands=commands,
        location=failure.location,
        subject=library.name if library else "",
    )
    yield found.replace(symptom_of=_causes(failure))


@check("job.connection-refused", advisory=True)
def connection_refused(rehearsal: Rehearsal) -> Iterator[Finding]:
    """The rehearsal blocked a network connection that the job tried to make.

    A rehearsal sends no data, so that it cannot upload a checkpoint, call a webhook or start a run
    in an experiment tracker. Downloads from the Hugging Face Hub and through torch.hub are allowed.
    Real training is not restricted.

    Remedy: Nothing was sent. If the job needs this connection to start, and the connection is safe,
    add --network.
    """
    remark = rehearsal.containment and rehearsal.containment.connections_remark
    if remark:
        yield note(remark, remedy=connection_refused.page.remedy)
