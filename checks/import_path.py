"""Checks that Python finds the project's own modules."""

import os
from typing import Iterator, Optional, Sequence

from envdoctor.formats.text import shown_path
from envdoctor.model.imports import OwnModule, OwnModuleKind, OwnModules
from envdoctor.model.job import Launch
from envdoctor.model.machine import Host, System
from envdoctor.model.python import Packages
from envdoctor.plugin import Finding, Target, check, error


def _other_ways(own: OwnModule) -> str:
    ways = []
    if own.installable:
        ways.append(f"install it once with `pip install -e {_as_argument(own.installable)}`")
    if own.run_as:
        ways.append(f"start the script with `-m {own.run_as}`")
    return f" You can instead {', or '.join(ways)}." if ways else ""


def _as_argument(folder: str) -> str:
    """Write a folder for a command, so that pip cannot take it for the name of a package."""
    shown = os.path.normpath(shown_path(os.path.join(folder, "")))
    return shown if os.path.isabs(shown) or shown == "." else os.path.join(".", shown)


def _python_path(folders: Sequence[str], target: Target, host: Host) -> str:
    separator = ";" if host.system == System.WINDOWS else ":"
    return separator.join(filter(None, (*folders, target.env.get("PYTHONPATH"))))


def _off_path(
    own: OwnModule, folders: Sequence[str], launch: Optional[Launch], target: Target, host: Host
) -> Finding:
    """folders has those of all such modules, since each command replaces the value."""
    if launch and "PYTHONPATH" in launch.env:
        where = launch.file.file if launch.file else "your command"
        remedy, commands = f"Add {own.folder} to the PYTHONPATH that {where} sets.", []
    else:
        remedy = "Add its folder to PYTHONPATH, in the terminal from which you start the job."
        commands = [host.shell.export("PYTHONPATH", _python_path(folders, target, host))]
    return error(
        f"The job imports {own.module}, which is in the project but not where Python looks.",
        evidence=[f"it is at {shown_path(own.path)}"],
        remedy=remedy + _other_ways(own),
        commands=commands,
    )


def _relative(own: OwnModule, launch: Optional[Launch], target: Target, host: Host) -> Finding:
    remedy, commands = "Remove the dots from that line, so that the import is absolute.", []
    if own.run_as:
        remedy = f"Start it with `-m {own.run_as}` in place of the file's name."
        if own.folder != target.cwd:
            remedy += f" For that, {own.folder} must be on PYTHONPATH."
            commands = [host.shell.export("PYTHONPATH", _python_path([own.folder], target, host))]
        if launch and launch.program and not launch.file and not launch.traits.sets_rank:
            words = [*launch.start[:-1], "-m", own.run_as, *launch.arguments]
            commands.append(host.shell.command(words))
    return error(
        f"The script imports from `{own.module}`, but a relative import works only in a package.",
        evidence=["a file that is started by its path is not a part of any package"],
        remedy=remedy,
        commands=commands,
    )


def _not_built(own: OwnModule, packages: Packages, target: Target, host: Host) -> Finding:
    folder = _as_argument(os.path.dirname(own.path))
    install = packages.install_command(target.python, "--no-build-isolation", "-e", folder)
    return error(
        f"The job imports {own.module}, which is part of the project and has not been built.",
        evidence=[f"{shown_path(own.path)} builds it"],
        remedy="Build and install it. C++ code needs a compiler, and CUDA code needs nvcc.",
        commands=[host.shell.command(install)] if install else (),
    )


def _submodule(own: OwnModule, host: Host) -> Finding:
    place = [] if _as_argument(own.folder) == "." else ["-C", shown_path(own.folder)]
    return error(
        f"The job imports {own.module}, but the git submodule {shown_path(own.path)} is empty.",
        remedy=(
            "Fetch the project's submodules. A ZIP file from GitHub cannot do that, so if you "
            "downloaded one, use `git clone --recursive` instead."
        ),
        commands=[
            host.shell.command(["git", *place, "submodule", "update", "--init", "--recursive"])
        ],
    )


def _hidden(own: OwnModule, target: Target, host: Host) -> Finding:
    top, init = own.module.partition(".")[0], shown_path(os.path.join(own.path, "__init__.py"))
    create = [target.python, "-c", f"open({init.replace(os.sep, '/')!r}, 'a').close()"]
    return error(
        f"The job imports {own.module}, but an installed package hides the project's {top}.",
        evidence=[f"{shown_path(own.path)} has no __init__.py, so Python prefers the package"],
        remedy=f"Create an empty file {init}, or give the folder another name.",
        commands=[host.shell.command(create)],
    )


def _part_missing(own: OwnModule) -> Finding:
    return error(
        f"The job imports {own.module}, but the project's {shown_path(own.path)} does not have it.",
        remedy=(
            "Check the spelling, and that your copy of the project is complete. The project's "
            "README may say how to download or generate that file."
        ),
    )


@check("job.import-path")
def import_path(
    own: OwnModules,
    launch: Optional[Launch],
    packages: Optional[Packages],
    target: Target,
    host: Host,
) -> Iterator[Finding]:
    """Python does not find a module that is part of the project.

    Python searches the folder of the script, and not the folder in which you type the command or
    its src folder. A module may also lie in a git submodule that was not fetched, or have to be
    compiled first. Do not install a package of the same name, which would be someone else's code.

    Remedy: Add the folder that holds the module to PYTHONPATH, or install the project with
    `pip install -e .` If a submodule is empty, run `git submodule update --init --recursive`.
    """
    off_path = [each for each in own.found.values() if each.kind == OwnModuleKind.OFF_PATH]
    folders = list(dict.fromkeys(each.folder for each in off_path))
    for name, module in own.found.items():
        if module.kind == OwnModuleKind.OFF_PATH:
            found = _off_path(module, folders, launch, target, host)
        elif module.kind == OwnModuleKind.RELATIVE:
            found = _relative(module, launch, target, host)
        elif module.kind == OwnModuleKind.NOT_BUILT:
            found = _not_built(module, packages or Packages(), target, host)
        elif module.kind == OwnModuleKind.SUBMODULE:
            found = _submodule(module, host)
        elif module.kind == OwnModuleKind.HIDDEN:
            found = _hidden(module, target, host)
        else:
            found = _part_missing(module)
        yield found.replace(location=module.location, subject=name)
