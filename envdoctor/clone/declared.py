"""Collects all that a project's files say about its packages, its Python and its indexes."""

import contextlib
import os
import re
from pathlib import Path
from typing import Dict, Iterable, Iterator, List, Optional, Sequence, Tuple

from envdoctor.formats.text import shown_path, split_lines
from envdoctor.job.launch.file import read_settings
from envdoctor.job.requirement_files.folder import CONDA_FILES, OTHER_FILE, PIP_FILES
from envdoctor.job.requirement_files.locks import LOCK_FILES, lock_entries
from envdoctor.job.requirement_files.reader import Reader
from envdoctor.job.requirement_files.readme import listed_names, readme_entries
from envdoctor.job.requirements import folders_upwards, marker_environment, requirements_for
from envdoctor.knowledge.torch_builds import OFFICIAL_INDEX
from envdoctor.model.errors import Unknown, UsageError
from envdoctor.model.findings import Location
from envdoctor.model.job import Launch
from envdoctor.model.python import Interpreter, canonical_name
from envdoctor.model.record import Record
from envdoctor.model.requirements import ProjectRequirement
from envdoctor.model.settings import Target
from envdoctor.model.units import MajorMinor

README = re.compile(r"(?i)(readme|install(ation)?|get(ting)?.started)(\.(md|rst|txt|markdown))?")
OWN_LOCK = "requirements.lock"
INDEX_OPTION = re.compile(
    r"(?<!\S)(--(?:extra-)?index-url|-i|--find-links|-f)[ =]{1,9}[\"']?((?:https?|file)://[^\s\"'`]+)"
)
INDEX_TABLE = re.compile(r"\[\[tool\.(uv\.index|poetry\.source|pdm\.source)\]\]")
ADDRESS = re.compile(r"(?<![\w+])(?:git\+)?(?:https?|file)://[^\s\"'`]+")
PYTHON = re.compile(r"(?i)(?<![\w-])python ?(?:==?|version)? ?[\"'^~]{0,2}(3\.\d{1,2})(?![\d+])")
PYTHON_RANGE = re.compile(
    r"(?:requires-python|python_requires|^python) ?= ?[\"']?([<>=!~][^\"'\n]{0,60})", re.M
)


class NamedIndex(Record):
    """An index, or a page of links, that one of the project's files names."""

    url: str
    is_page: bool
    location: Location
    NOT_SHOWN = ("url",)  # it may hold a login


class Declared(Record):
    """What the files say, for one Python."""

    folder: Path  # the nearest that lists packages, or else the top of the project
    listed: Tuple[ProjectRequirement, ...]  # by the requirement files
    locked: Tuple[ProjectRequirement, ...]
    mentioned: Tuple[ProjectRequirement, ...]  # by a README, or in a file for another installer
    indexes: Tuple[NamedIndex, ...]
    python: Optional[MajorMinor]  # the one that it was written with
    pythons: str  # the specifier of those that it allows


def text_of(path: Path) -> str:
    try:
        return read_settings(str(path))
    except UsageError:
        return ""


def _files_like(pattern: str, folders: Iterable[Path]) -> List[Path]:
    found: List[Path] = []
    for folder in folders:
        with contextlib.suppress(OSError):
            found += [folder / n for n in sorted(os.listdir(folder)) if re.fullmatch(pattern, n)]
    return found


def _readmes(folders: Sequence[Path]) -> List[Path]:
    return _files_like(README.pattern, [*folders, folders[-1] / "docs"])


def is_project(launch: Launch, target: Target) -> bool:
    """Return whether the script is part of a project, and not a file by itself."""
    folders = folders_upwards(launch, target)
    marks = (folder / name for folder in folders for name in (".git", *PIP_FILES, "requirements"))
    return any(map(os.path.exists, marks)) or bool(
        _readmes(folders) or _files_like(OTHER_FILE, folders)
    )


def _indexes_in(path: Path) -> Iterator[NamedIndex]:
    """PyTorch's own index is left out, because envdoctor reads that in any case."""
    in_table, is_prose = False, README.fullmatch(path.name)
    for number, line in enumerate(split_lines(text_of(path)), 1):
        line, place = line.strip(), Location(shown_path(str(path)), number)
        in_table = bool(INDEX_TABLE.match(line)) if line.startswith("[") else in_table
        found = INDEX_OPTION.findall(line)
        if in_table and line.startswith("url"):
            found += [("", url) for url in ADDRESS.findall(line)]
        if line.startswith("#") or (is_prose and "pip" not in line and not line.startswith("-")):
            continue
        for option, url in found:
            if not url.startswith(OFFICIAL_INDEX):
                yield NamedIndex(url, option in ("-f", "--find-links"), place)


def address_of(requirement: ProjectRequirement) -> str:
    """Return the URL that a requirement's line gives for it, or "" if it gives none."""
    file, line = requirement.location
    urls: List[str] = ADDRESS.findall("".join(split_lines(text_of(Path(file)))[line - 1 : line]))
    named = [url for url in urls if requirement.name in canonical_name(url)]
    url = next(iter(named or urls), "")
    return url if url.startswith("git+") or re.search(r"\.(whl|zip|gz)(#|$)", url) else ""


def _leniently(requirements: Iterable[ProjectRequirement]) -> List[ProjectRequirement]:
    """Return the requirements of a file that only adds to the main ones, if it can be read."""
    try:
        return list(requirements)
    except Unknown:
        return []


def _python(folders: Sequence[Path], files: Sequence[Path]) -> Optional[MajorMinor]:
    texts = [f"python {text_of(folder / '.python-version')}" for folder in folders]
    texts += (text_of(path) for path in files if path.suffix not in (".toml", ".py", ".cfg"))
    found = next(filter(None, map(PYTHON.search, texts)), None)
    return MajorMinor.parse(found[1]) if found else None


def declared_for(launch: Launch, target: Target, interpreter: Interpreter) -> Declared:
    """Read the files. Raises Unknown if a main file of requirements cannot be parsed."""
    folders = folders_upwards(launch, target)
    listed = requirements_for(launch, target, interpreter.replace(prefix="")).requirements
    places = [Path(os.path.abspath(each.location.file)) for each in listed]
    needing = [place for place, each in zip(places, listed) if each.needed]
    folder = next((f for f in folders if needing and f in needing[0].parents), folders[-1])
    reader, readmes = Reader(marker_environment(target, interpreter)), _readmes(folders)
    locked = _leniently(reader.read(folder / OWN_LOCK))
    for path in (folder / name for name in LOCK_FILES):
        locked += reader.of_entries(lock_entries(path), path)
    others = [folder / name for name in CONDA_FILES]
    mentioned: List[ProjectRequirement] = []
    for path in readmes:
        mentioned += _leniently(reader.of_entries(readme_entries(text_of(path)), path))
    for path in others:
        mentioned += _leniently(reader.read(path))
    for path in readmes:
        mentioned += _leniently(reader.of_entries(listed_names(text_of(path)), path))
    files = list(dict.fromkeys((*others, *places, *(folder / n for n in PIP_FILES), *readmes)))
    indexes: Dict[str, NamedIndex] = {}
    for index in (index for path in files for index in _indexes_in(path)):
        indexes.setdefault(index.url, index)
    ranges = (PYTHON_RANGE.search(text_of(folder / name)) for name in PIP_FILES[1:])
    return Declared(
        folder,
        listed,
        tuple(locked),
        tuple(mentioned),
        tuple(indexes.values()),
        _python(folders, files),
        next((found[1].strip() for found in ranges if found), ""),
    )
