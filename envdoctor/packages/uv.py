"""Runs the uv that comes with envdoctor: directly, or in the sandbox if it may run a build."""

import os
from pathlib import Path
from typing import Callable, Dict, Mapping, Sequence, TypeVar

from envdoctor.model.errors import Unknown
from envdoctor.model.settings import Settings, Target
from envdoctor.process.child import Finished, run_program
from envdoctor.process.containment.trial import Trial, contained
from envdoctor.process.programs import own_uv

T = TypeVar("T")
# Runs a command in its folder, with these variables added.
Runner = Callable[[Sequence[str], Mapping[str, str]], Finished]


def uv_program() -> str:
    program = own_uv()
    if not program:
        raise Unknown("uv, which the search needs, is missing. Reinstall envdoctor")
    return program


def _variables() -> Dict[str, str]:
    """UV_TORCH_BACKEND is left out, because it would make uv choose the build of torch."""
    return {name: value for name, value in os.environ.items() if name != "UV_TORCH_BACKEND"}


def direct_runner(folder: Path, seconds: float) -> Runner:
    """Return a runner for commands that build nothing. They use the user's own cache."""
    return lambda argv, env: run_program(argv, {**_variables(), **env}, seconds, cwd=str(folder))


class BuildSandbox:
    """Runs commands that may run a package's code, with the network open and a cache of its own."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self.folder = trial, trial.folder / "builds"
        self.folder.mkdir()

    def runner(self, seconds: float) -> Runner:
        def run(argv: Sequence[str], env: Mapping[str, str]) -> Finished:
            more = {**env, "UV_CACHE_DIR": str(self.folder / "cache")}
            return self._trial.run([*argv, "--directory", str(self.folder)], more, seconds)

        return run


def with_build_sandbox(settings: Settings, target: Target, work: Callable[[BuildSandbox], T]) -> T:
    return contained(
        settings.replace(network=True),
        target.replace(env=_variables()),
        lambda trial: work(BuildSandbox(trial)),
    )
