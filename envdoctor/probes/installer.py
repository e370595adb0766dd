"""Finds the tool that installed the environment's torch, and whether it can be used."""

import importlib.metadata
import os
import sys
from pathlib import Path
from typing import Iterator, Optional, Tuple

from envdoctor.formats.text import read_text
from envdoctor.knowledge.torch_builds import COMPANIONS
from envdoctor.model.python import (
    CondaPackage,
    Installer,
    InstallerKind,
    Interpreter,
    Package,
    Packages,
)
from envdoctor.model.settings import Target
from envdoctor.model.units import numbers
from envdoctor.plugin.declarations import fact
from envdoctor.probes.conda_records import conda_records
from envdoctor.probes.metadata import torch_pin_of
from envdoctor.probes.pixi import manifest_of
from envdoctor.process.programs import on_path, own_uv

CONDA_NAMES = ("pytorch", "pytorch-cpu", "pytorch-gpu", "cpuonly", *COMPANIONS)


def _conda_packages(prefix: str) -> Iterator[CondaPackage]:
    records = conda_records(prefix)
    return (records[name].package() for name in sorted(records) if name in CONDA_NAMES)


def _pip_replaced(prefix: str, torch: Optional[Package]) -> bool:
    """Return whether the imported torch is not conda's, although conda has a record of one."""
    record = conda_records(prefix)["pytorch"]
    return bool(torch and record.python_records() and not record.owns(torch))


def find_program(target: Target, *names: Optional[str]) -> Optional[str]:
    """Return the full path of the first program found, since fixes run in another folder."""
    found = (on_path(name, target.probe_env.get("PATH")) for name in names if name)
    return next(map(os.path.abspath, filter(None, found)), None)


def find_uv(target: Target) -> Optional[str]:
    return find_program(target, target.probe_env.get("UV"), "uv")


def find_pixi(target: Target) -> Optional[str]:
    return find_program(target, target.probe_env.get("PIXI_EXE"), "pixi")


def conda_installer(interpreter: Interpreter, target: Target) -> Installer:
    owned = tuple(_conda_packages(interpreter.prefix))
    named = [target.probe_env.get(variable) for variable in ("CONDA_EXE", "MAMBA_EXE")]
    program = find_program(target, *named, "conda", "mamba", "micromamba")
    command = (program or "conda", "install", "--prefix", interpreter.prefix)
    obstacle = None if program else "conda manages this environment, and conda is not on PATH"
    found = Installer(InstallerKind.CONDA, command, interpreter.prefix, obstacle, owned)
    return _with_obstacle(found, interpreter, target)


def _own_pip_takes_python_option() -> bool:
    try:
        return numbers(importlib.metadata.version("pip")) >= (22, 3)  # the first that has --python
    except importlib.metadata.PackageNotFoundError:
        return False


def _pip_or_uv(
    interpreter: Interpreter, target: Target, packages: Packages, old: Optional[Package]
) -> Installer:
    python, site, user_site = interpreter.path, interpreter.site, interpreter.user_site
    uv = find_uv(target)
    has_pip = "pip" in packages.installed
    in_user_site = old and os.path.dirname(old.record) == user_site
    if user_site and in_user_site and has_pip:  # uv cannot install there
        return Installer(InstallerKind.PIP, (python, "-m", "pip", "install", "--user"), user_site)
    by_uv = old and read_text(Path(old.record, "INSTALLER")).strip() == "uv"
    if uv and (by_uv or not has_pip):
        return Installer(InstallerKind.UV, (uv, "pip", "install", "--python", python), site)
    if not has_pip and _own_pip_takes_python_option():
        own_pip = (sys.executable, "-m", "pip", "--python", python, "install")
        return Installer(InstallerKind.PIP, own_pip, site)
    command = (python, "-m", "pip", "install")
    if not has_pip:
        uv = own_uv()
        if uv:
            return Installer(InstallerKind.UV, (uv, "pip", "install", "--python", python), site)
        obstacle = "this environment has no pip, and uv is not on PATH"
        return Installer(InstallerKind.PIP, command, site, obstacle)
    if user_site and not interpreter.virtual and not _writable(site):
        return Installer(InstallerKind.PIP, (*command, "--user"), user_site)
    return Installer(InstallerKind.PIP, command, site)


def _writable(folder: str) -> bool:
    path = Path(folder)
    return os.access(next(p for p in (path, *path.parents) if p.exists()), os.W_OK)


def _obstacle(installer: Installer, interpreter: Interpreter) -> Optional[str]:
    """Return why envdoctor cannot install into this environment, or None if it can."""
    if interpreter.externally_managed and installer.kind != InstallerKind.CONDA:
        return "this Python belongs to the system (PEP 668), and installing into it could break it"
    if not _writable(installer.folder):
        return f"{installer.folder} is not writable"
    return installer.obstacle


def _with_obstacle(installer: Installer, interpreter: Interpreter, target: Target) -> Installer:
    manifest = manifest_of(interpreter.prefix)
    if manifest and installer.folder != interpreter.user_site:
        obstacle = (
            None if find_pixi(target) else "pixi manages this environment, and is not on PATH"
        )
        return installer.replace(obstacle=obstacle, pixi_manifest=manifest)
    return installer.replace(obstacle=_obstacle(installer, interpreter))


def _cannot_replace(old: Package, installer: Installer, interpreter: Interpreter) -> Optional[str]:
    """Return why this installer cannot replace the copy that is imported, or None if it can."""
    folder, name = os.path.dirname(old.record), f"{old.name} {old.version}"
    path = [os.path.realpath(entry) for entry in interpreter.sys_path]
    theirs, ours = os.path.realpath(folder), os.path.realpath(installer.folder)
    if theirs == ours:
        listed = Path(old.record, "RECORD").exists()
        return None if listed else f"{name} has no list of its files, so it cannot be replaced"
    if ours in path and theirs in path[: path.index(ours)]:
        return f"Python imports {name} from {folder}, which comes before the environment"
    return None


def wheel_installer(
    interpreter: Interpreter, target: Target, packages: Packages, name: str
) -> Installer:
    """Return the pip or uv that installed this package. A new package gets torch's."""
    old = packages.installed.get(name)
    chosen = _pip_or_uv(interpreter, target, packages, old or packages.installed.get("torch"))
    found = _with_obstacle(chosen, interpreter, target)
    if old and not found.obstacle:
        return found.replace(obstacle=_cannot_replace(old, found, interpreter))
    return found


def _torch_pins(packages: Packages) -> Iterator[Tuple[str, str]]:
    for package in packages.installed.values():
        if package.name not in COMPANIONS:
            pin = torch_pin_of(package)
            if pin:
                yield package.name, pin


@fact
def installer(interpreter: Interpreter, target: Target, packages: Packages) -> Installer:
    conda_torch = any(package.name == "pytorch" for package in _conda_packages(interpreter.prefix))
    if conda_torch and not _pip_replaced(interpreter.prefix, packages.installed.get("torch")):
        found = conda_installer(interpreter, target)
    else:
        found = wheel_installer(interpreter, target, packages, "torch")
    return found.replace(torch_pins=tuple(_torch_pins(packages)))
