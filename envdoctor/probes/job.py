"""The training job, read without running it."""

from dataclasses import replace
from typing import Optional

from envdoctor.job.launch import parse_launch
from envdoctor.model.declarations import fact
from envdoctor.model.errors import NotApplicable, Unknown
from envdoctor.model.job import Compilation, Compilers, JobSource, Launch
from envdoctor.model.machine import UsableGpus
from envdoctor.model.python import Interpreter, Packages
from envdoctor.model.settings import Settings, Target
from envdoctor.probes.store import Facts


@fact
def launch(settings: Settings) -> Launch:
    if not settings.launch:
        raise NotApplicable("no training command was given after --")
    return parse_launch(settings.launch)


def _start_method(target: Target, interpreter: Optional[Interpreter], chosen: bool) -> str:
    if interpreter and not chosen:
        return interpreter.start_method
    if target.platform != "linux":
        return "spawn"
    return "forkserver" if interpreter and interpreter.release >= (3, 14) else "fork"


@fact
def job_source(
    launch: Launch,
    target: Target,
    settings: Settings,
    interpreter: Optional[Interpreter],
    facts: Facts,
) -> JobSource:
    from envdoctor.job.reading import read_job
    from envdoctor.job.state import World

    if launch.launcher == "unknown":
        raise Unknown(f"{launch.words[0]} is not a launcher that envdoctor can read")
    method = _start_method(target, interpreter, chosen=settings.platform is not None)

    def count_gpus() -> int:
        usable = facts.optional(UsableGpus)
        return len(usable.gpus) if usable else target.gpus

    world = World(launch, target, target.platform, method, count_gpus)
    here = read_job(world)
    if target.platform == "windows":
        return JobSource(here, here)
    return JobSource(here, read_job(replace(world, platform="windows", start_method="spawn")))


@fact
def compilers(
    launch: Optional[Launch], source: Optional[JobSource], packages: Optional[Packages]
) -> Compilers:
    users = list(source.here.compilations) if source else []
    if launch and launch.launcher == "deepspeed":
        users.append(Compilation("deepspeed", None))
    if not source and not users and packages and "deepspeed" in packages.installed:
        users.append(Compilation("deepspeed", None, certain=False))
    return Compilers(tuple(users))
