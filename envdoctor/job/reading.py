"""Reads a job from its entry file to its end."""

import os
from typing import Tuple

from envdoctor.job.reader import Reader
from envdoctor.job.state import TooMuch, World
from envdoctor.model.errors import Unknown
from envdoctor.model.job import Reading


def _entry(reader: Reader, world: World) -> Tuple[str, str]:
    """The entry file, and its dotted name if it has one."""
    launch = world.launch
    if launch.script:
        path = os.path.normpath(os.path.join(world.target.cwd, launch.script))
        return os.path.join(path, "__main__.py") if os.path.isdir(path) else path, ""
    for name in (f"{launch.module}.__main__", str(launch.module)):
        found = reader.project.find(name)
        if found and os.path.isfile(found):
            reader.import_module(name.rpartition(".")[0])
            return found, name
    raise Unknown(f"the module {launch.module} is not among the files of {world.target.cwd}")


def read_job(world: World) -> Reading:
    reader = Reader(world)
    noticed = reader.state.noticed
    path, dotted = _entry(reader, world)
    try:
        reader.run_module("__main__", path, dotted)
        for loader in list(noticed.lost_loaders):
            reader.workers.start(loader, assumed=True)
    except (TooMuch, RecursionError):
        noticed.gaps.append(f"the job is too large or too deep to follow past {reader.state.here}")
    # Workers do not import a package's __main__ again.
    unguarded = [] if dotted.endswith(".__main__") else noticed.unguarded
    return Reading(
        unpicklable=tuple(sorted(noticed.unpicklable.values(), key=lambda found: found.span)),
        unguarded=tuple(sorted(unguarded, key=lambda found: bool(found.handover.condition))[:1]),
        nccl=tuple(
            {r.decided_at: r for r in sorted(noticed.nccl, key=lambda r: r.certain)}.values()
        ),
        compilations=tuple(dict.fromkeys(noticed.compilations)),
        gaps=tuple(dict.fromkeys(noticed.gaps)),
    )
