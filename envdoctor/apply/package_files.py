"""The files of installed packages, in a site-packages folder or a conda prefix."""

import contextlib
import csv
import glob
import json
import os
import shutil
from pathlib import Path
from typing import Dict, Iterable, Iterator, List, Set

from envdoctor.apply.atomic import temporary_name
from envdoctor.formats.text import read_text
from envdoctor.model.python import packages_in

CONDA_META = "conda-meta"
CONDA_SITES = ("lib/python3*/site-packages", "Lib/site-packages")
STANDARD_FOLDERS = ("bin", "Scripts", "lib", "lib64")
BY_WHEEL = ("uv-pixi", "uv", "pip")


def _wheels_of_pixi(prefix: str) -> Dict[str, str]:
    """pixi installs wheels and conda's packages in one go, so the wheels count as its prefix's."""
    found = {}
    if Path(prefix, CONDA_META, "pixi").exists():
        sites = (path for site in CONDA_SITES for path in Path(prefix).glob(site))
        for site in (path for path in sites if not path.parent.is_symlink()):
            for package in packages_in(os.path.relpath(site, prefix), os.listdir(site)):
                if read_text(Path(prefix, package.record, "INSTALLER")).strip() in BY_WHEEL:
                    found[package.record] = package.name
    return found


def inventory(folder: str, conda: bool) -> Dict[str, str]:
    """Return each package's name, by the relative path of its record.

    A record is a dist-info or egg-info folder, or a JSON file in conda-meta.
    """
    if conda:
        records = Path(folder, CONDA_META).glob("*-*-*.json")
        found = {os.path.join(CONDA_META, r.name): r.stem.rsplit("-", 2)[0] for r in records}
        return {**found, **_wheels_of_pixi(folder)}
    entries = os.listdir(folder) if os.path.isdir(folder) else []
    return {package.record: package.name for package in packages_in("", entries)}


def walk(folder: str, start: str = "") -> Iterator[str]:
    """Yield the files, links and empty folders under start, as paths relative to folder."""
    for parent, folders, names in os.walk(os.path.join(folder, start)):
        if os.path.isdir(os.path.join(parent, CONDA_META)):  # conda's base holds other environments
            folders[:] = set(folders) - {"envs", "pkgs"}
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        relative = os.path.relpath(parent, folder)
        entries = (*names, *links) if names or folders else ("",)
        yield from (os.path.normpath(os.path.join(relative, name)) for name in entries)


def listed_in(folder: str, record: str) -> Dict[str, str]:
    """Return the files that a record lists, with any hashes. A damaged record lists nothing."""
    path = Path(folder, record)
    try:
        if record.startswith(CONDA_META):
            return {os.path.normpath(name): "" for name in json.loads(path.read_bytes())["files"]}
        rows = csv.reader((path / "RECORD").read_text(encoding="utf-8").splitlines())
        site = "" if os.path.isabs(record) else os.path.dirname(record)
        return {
            os.path.normpath(os.path.join(site, row[0])): "".join(row[1:2]) for row in rows if row
        }
    except (OSError, ValueError, KeyError, csv.Error):
        return {}


def files_of(folder: str, record: str) -> List[str]:
    """Return a package's files that exist, including those of its record."""
    own = list(walk(folder, record)) if Path(folder, record).is_dir() else [record]
    names = dict.fromkeys((*listed_in(folder, record), *map(os.path.normpath, own)))
    return [name for name in names if _is_file_or_link(os.path.join(folder, name))]


def is_whole(folder: str, record: str) -> bool:
    needed = [name for name in listed_in(folder, record) if not name.endswith(".pyc")]
    return bool(needed) and all(os.path.lexists(os.path.join(folder, name)) for name in needed)


def is_unchanged(kept: str, path: str) -> bool:
    """Return whether path is still the file that was kept, as a hard link or as a copy."""
    if not os.path.lexists(path):
        return False
    if os.path.islink(kept) and os.path.islink(path):
        return os.readlink(kept) == os.readlink(path)
    old, now = os.lstat(kept), os.lstat(path)
    if old.st_nlink > 1 or os.path.samestat(old, now):
        return os.path.samestat(old, now)
    return (old.st_size, old.st_mtime_ns) == (now.st_size, now.st_mtime_ns)


def _is_file_or_link(path: str) -> bool:
    return os.path.islink(path) or os.path.isfile(path)


def duplicate(source: str, target: str, copy: bool = False) -> None:
    """Hard-link or copy a file. A link takes no space, and is safe unless the file is edited."""
    if not copy and not os.path.islink(source):
        with contextlib.suppress(OSError):
            os.link(source, target)
            return
    shutil.copy2(source, target, follow_symlinks=False)


def restore(kept: str, path: str) -> None:
    if os.path.lexists(path) and os.path.samestat(os.lstat(kept), os.lstat(path)):
        return
    temporary = temporary_name(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if os.path.lexists(temporary):
        os.unlink(temporary)
    duplicate(kept, temporary)
    os.replace(temporary, path)


def _holds_data(directory: Path) -> bool:
    """Return whether this is a folder such as ../../../share/man, which only packages fill."""
    below = os.fspath(directory).rpartition("..")[2].strip(os.sep)
    return bool(below) and below not in STANDARD_FOLDERS


def remove(folder: str, names: Iterable[str]) -> None:
    """Remove files, their compiled copies, and the folders that this leaves empty."""
    emptied: Set[Path] = set()
    holders: Set[Path] = set()
    for name in names:
        path = Path(folder, name)
        files = [path]
        if path.suffix == ".py":
            files += (path.parent / "__pycache__").glob(f"{glob.escape(path.stem)}.*.pyc")
        for file in files:
            if _is_file_or_link(str(file)):
                file.unlink()
            elif file.is_dir():
                emptied.add(file)
            holders.add(file.parent)
    for parent in {each for holder in holders for each in (holder, *holder.parents)}:
        if Path(folder) in parent.parents and (".." not in parent.parts or _holds_data(parent)):
            emptied.add(parent)
    for directory in sorted(emptied, key=lambda p: len(p.parts), reverse=True):
        with contextlib.suppress(OSError):
            directory.rmdir()
