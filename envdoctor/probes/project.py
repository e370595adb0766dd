"""What the job's project asks of torch, and what has been done to the standard library."""

import os
import re
from pathlib import Path
from typing import Iterator, List, Set

from envdoctor.job.launch import import_root
from envdoctor.job.launch_file import read_settings
from envdoctor.model.declarations import fact
from envdoctor.model.errors import UsageError
from envdoctor.model.findings import Location
from envdoctor.model.job import Launch, Pin, Pins, StdlibPatches
from envdoctor.model.python import Interpreter
from envdoctor.model.settings import PLATFORM_NAMES, Target
from envdoctor.model.text import shown_path, split_lines
from envdoctor.probes.host import read_text

FILES = ("requirements.txt", "pyproject.toml", "environment.yml", "environment.yaml")
REQUIREMENT = re.compile(
    r"""(?:^[\s-]*(?:\w+::)?|["'])(?:py)?torch\s*(?:\[\w*\])?\s*"""
    r"""((?:[<>=!~]=?=?\s*\d[\w.*+]*\s*,?\s*)+)(?:;([^#]*))?""",
    re.IGNORECASE,
)
OTHER_PICKLER = re.compile(r"\s*(import|from)\s[^#]*\b(dill|cloudpickle)\b")


def _applies(marker: str, target: Target, interpreter: Interpreter) -> bool:
    from packaging.markers import Marker

    sys_platform, _, system = PLATFORM_NAMES[target.platform]
    environment = {"sys_platform": sys_platform, "platform_system": system}
    environment.update(
        python_version=str(interpreter.release), python_full_version=interpreter.version
    )
    for text in (
        marker,
        marker.strip().rstrip("],").strip()[:-1],
    ):  # less the quote of a TOML string
        try:
            return Marker(text).evaluate(environment)
        except ValueError:
            continue
    return False


def _pins_in(
    path: Path, target: Target, interpreter: Interpreter, seen: Set[Path]
) -> Iterator[Pin]:
    seen.add(path.resolve())
    try:
        lines = split_lines(read_settings(str(path)))
    except UsageError:
        return
    optional = False
    for number, line in enumerate(lines, 1):
        line = re.sub(r"(^|\s)#.*", "", line.rstrip())
        if path.suffix == ".toml" and line.startswith("["):
            optional = line.strip() != "[project]"
        included = re.match(r"\s*(?:-r|--requirement)[\s=]*(\S+)", line)
        if included and (path.parent / included[1]).resolve() not in seen:
            yield from _pins_in(path.parent / included[1], target, interpreter, seen)
        match = None if optional else REQUIREMENT.search(line)
        if match and (not match[2] or _applies(match[2], target, interpreter)):
            specifier = re.sub(r"\s", "", match[1]).rstrip(",")
            conda = re.match(r"=(\d[\d.]*\d)", specifier)
            yield Pin(
                f"=={conda[1]}.*" if conda else specifier, Location(shown_path(str(path)), number)
            )


@fact
def pins(launch: Launch, target: Target, interpreter: Interpreter) -> Pins:
    """From the nearest folder that has any: the script's, and upwards within its project."""
    start, cwd = Path(import_root(launch, target.cwd)), Path(target.cwd).resolve()
    chain: List[Path] = [start, *start.parents]
    top = next((f for f in chain if (f / ".git").exists() and f != Path.home()), cwd)
    for folder in chain[: chain.index(top) + 1] if top in chain else (start, cwd):
        found = [
            pin for name in FILES for pin in _pins_in(folder / name, target, interpreter, set())
        ]
        if found:
            return Pins(tuple(found))
    return Pins()


@fact
def stdlib_patches(interpreter: Interpreter) -> StdlibPatches:
    sources = sorted(Path(interpreter.stdlib, "multiprocessing").glob("*.py"))
    return StdlibPatches(
        tuple(
            (Location(os.fspath(path), number), line.strip())
            for path in sources
            for text in [read_text(path)]
            if "dill" in text or "cloudpickle" in text
            for number, line in enumerate(split_lines(text), 1)
            if OTHER_PICKLER.match(line)
        )
    )
