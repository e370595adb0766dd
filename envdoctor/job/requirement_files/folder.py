"""Decides which of a folder's files say what the project needs, and which are only alternatives."""

import contextlib
import os
import re
from pathlib import Path
from typing import Dict, List

from envdoctor.job.requirement_files.reader import Reader, as_optional
from envdoctor.model.errors import Unknown
from envdoctor.model.requirements import ProjectRequirement

Requirements = List[ProjectRequirement]

PIP_FILES = ("requirements.txt", "pyproject.toml", "setup.cfg", "setup.py")
CONDA_FILES = ("environment.yml", "environment.yaml")
MAIN_IN_FOLDER = ("requirements", "base", "common", "core", "default", "main", "runtime")
OTHER_FILE = (
    r"(?i)(.*[-_.])?(require?ments?([-_.].*)?\.txt|(environment|env|conda)([-_.].*)?\.ya?ml)"
)
# A file with one of these words in its name is for something else than training.
SIDE_PURPOSES = (
    r"(?i)(?<![a-z])(dev|develop|development|docs?|readthedocs|tests?|testing|lint|style|ci|build|"
    r"optional|extras?|demo|app|web|webui|examples?|notebooks?|eval|export|deploy|serve|"
    r"inference|benchmarks?|constraints?|old|legacy)(?![a-z])"
)
MAX_OTHER_FILES = 30


def requirements_in(folder: Path, reader: Reader, in_conda: bool) -> Requirements:
    """Return the requirements of the folder's main files, followed by those of the others."""
    pip_files = [folder / name for name in PIP_FILES]
    pip_files += [folder / "requirements" / f"{name}.txt" for name in MAIN_IN_FOLDER]
    conda_files = [folder / name for name in CONDA_FILES]
    has_txt = os.path.isfile(folder / "requirements.txt")
    if in_conda:
        paths = [*conda_files, *pip_files]
    else:  # beside requirements.txt, environment.yml is only another way to make an environment
        paths = pip_files if has_txt else [*pip_files, *conda_files]
    main = _without_contradictions([list(reader.read(path)) for path in paths])
    others = _other_files(folder, reader)
    has_main = any(each.needed for each in main) or has_txt
    agreed = [] if has_main else _agreed(others)
    rest = [as_optional(each) for file in others.values() for each in file]
    # A line that is reached in several ways counts once, in the first of them.
    unique: Dict[object, ProjectRequirement] = {}
    for each in sorted([*main, *agreed, *rest], key=lambda r: (not r.needed, not r.specifier)):
        unique.setdefault((each.name, each.location, each.specifier or each.suggested), each)
    return list(unique.values())


def _without_contradictions(files: List[Requirements]) -> Requirements:
    """Let the first file that names one version of a package overrule the other files."""
    decides: Dict[str, int] = {}
    for index, file in enumerate(files):
        for each in file:
            if each.specifier.startswith("=="):
                decides.setdefault(each.name, index)
    return [
        each
        if decides.get(each.name, index) == index
        else as_optional(each).replace(needed=each.needed)
        for index, file in enumerate(files)
        for each in file
    ]


def _other_files(folder: Path, reader: Reader) -> Dict[str, Requirements]:
    """Read files such as requirements-cpu.txt. One that cannot be read is left out."""
    paths = [folder / name for name in _listing(folder) if re.fullmatch(OTHER_FILE, name)]
    inner = folder / "requirements"
    paths += [inner / name for name in _listing(inner) if name.endswith(".txt")]
    found = {}
    for path in [path for path in paths if not reader.has_read(path)][:MAX_OTHER_FILES]:
        with contextlib.suppress(Unknown):
            found[path.name] = list(reader.fresh().read(path))
    return found


def _listing(folder: Path) -> List[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _agreed(files: Dict[str, Requirements]) -> Requirements:
    """Return what holds whichever of the alternative files the user has installed."""
    choices = [file for name, file in files.items() if not re.search(SIDE_PURPOSES, name)]
    if not choices:
        return []
    shared = set.intersection(*({(r.name, r.specifier, r.needed) for r in f} for f in choices))
    return [each for each in choices[0] if (each.name, each.specifier, each.needed) in shared]
