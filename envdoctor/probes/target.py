"""Decides which interpreter is examined, and with which environment."""

import os
import re
import shutil
import sys
from pathlib import Path
from typing import Mapping, Optional

from envdoctor.model.errors import UsageError
from envdoctor.model.job import Launch
from envdoctor.model.settings import Settings, Target

SYSTEM = {"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux")


def _in_folder(folder: str) -> Optional[str]:
    names = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe", "python", "python3")
    paths = (os.path.join(folder, *name.split("/")) for name in names)
    return next((p for p in paths if os.path.lexists(p) and not os.path.isdir(p)), None)


def _named(name: str, env: Mapping[str, str]) -> str:
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        found = _in_folder(path)
        if not found:
            raise UsageError(f"{name} is a folder with no Python in it")
        return found
    found = path if os.path.lexists(path) else shutil.which(path, path=env.get("PATH"))
    if not found:
        raise UsageError(f"the interpreter {name} does not exist")
    return found


def _of_launch(launch: Launch, env: Mapping[str, str]) -> Optional[str]:
    if not launch.program:
        return None
    program = launch.program
    found = shutil.which(
        os.path.join(launch.cwd or "", program) if os.path.dirname(program) else program,
        path=env.get("PATH"),
    )
    if not found and launch.file:  # it may be written for another machine
        return None
    if not found and (os.path.dirname(launch.program) or re.search(r"\d", launch.program)):
        raise UsageError(f"{launch.program}, which starts the training command, does not exist")
    if not found or re.match(r"python|py(\.exe)?$", os.path.basename(found), re.IGNORECASE):
        return found
    try:
        with open(found, "rb") as launcher:
            shebang = re.match(rb"#!(/\S*python[\d.]*)\s", launcher.readline(4096))
    except OSError:
        shebang = None
    folder = Path(found).parent
    if shebang:
        return os.fsdecode(shebang[1])
    return _in_folder(str(folder)) or (
        _in_folder(str(folder.parent)) if SYSTEM == "windows" else None
    )


def _default(env: Mapping[str, str]) -> str:
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        active = _in_folder(env[variable]) if env.get(variable) else None
        if active:
            return active
    on_path = (shutil.which(name, path=env.get("PATH")) for name in ("python", "python3"))
    return next(filter(None, on_path), sys.executable)


def find_target(settings: Settings, launch: Optional[Launch]) -> Target:
    env = {**os.environ, **(launch.env if launch else {})}
    if settings.python:
        python = _named(settings.python, env)
    else:
        python = (_of_launch(launch, env) if launch else None) or _default(env)
    gpus = settings.gpus
    if gpus is None:
        gpus = 0 if launch and launch.cpu else (launch and launch.processes) or 1
    # Not resolved: following a venv's link would leave the venv.
    return Target(
        os.path.abspath(python),
        gpus,
        settings.platform or SYSTEM,
        (launch and launch.cwd) or os.getcwd(),
        env,
    )
