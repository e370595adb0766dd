"""Training in several processes."""

import re
from typing import Iterator, Optional

from envdoctor.model.job import JobSource, Launch, SourceReading
from envdoctor.model.machine import Host, UsableGpus
from envdoctor.model.python import Nccl
from envdoctor.model.units import count
from envdoctor.plugin import Finding, Unknown, check, error, note, warning

REMEDY = "Choose the backend at run time: NCCL where it exists, and gloo elsewhere."


@check("distributed.nccl-missing", symptom_of="torch.cpu-only")
def nccl_missing(source: JobSource, nccl: Nccl) -> Iterator[Finding]:
    """Only Linux builds for a GPU have NCCL, so reinstalling torch on Windows changes nothing."""
    if nccl.available:
        for request in source.on_windows.nccl[:1]:
            message = "The job asks for NCCL, so it would fail on Windows."
            yield note(
                message, remedy="--platform windows has the fix.", location=request.decided_at
            )
        return
    for request in source.here.nccl:
        yield (error if request.certain else warning)(
            f"The job {'asks' if request.certain else 'may ask'} for NCCL, but {nccl.reason}.",
            evidence=[
                f'"nccl" from {request.decided_at} reaches init_process_group at {request.call}',
                *source.here.decoy_lines("backend"),
            ],
            remedy=REMEDY,
            location=request.decided_at,
            subject=request.decided_at.file,
        )
    if source.here.gaps:
        raise Unknown(source.here.gaps[0])


@check("distributed.too-many-ranks", symptom_of="cuda.too-few-gpus")
def too_many_ranks(
    launch: Launch, usable: UsableGpus, source: Optional[SourceReading], host: Host
) -> Iterator[Finding]:
    """Each process wants its own GPU. NCCL refuses to share one, and gloo runs out of memory."""
    gpus, ranks = len(usable.gpus), source.here.ranks if source else None
    what, processes, location = "The command", launch.processes, launch.processes_at or launch.file
    if not processes and ranks:
        what, processes, location = ranks.what, ranks.count, ranks.location
    if not processes or processes <= gpus:
        return
    words, at = list(launch.words), launch.processes_word
    if at is not None:
        words[at] = re.sub(r"\d+$", str(gpus), words[at])
    yield error(
        f"{what} starts {count(processes, 'process')} for {count(gpus, 'GPU')}.",
        evidence=map(str, usable.gpus[:8]),
        remedy="Start one process for each GPU. The effective batch size shrinks to match.",
        commands=[host.shell.command(words)] if at is not None else (),
        location=location,
    )
