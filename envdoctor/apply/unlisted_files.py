"""Finds the files that an installer may overwrite, although no package's record lists them.

An interrupted pip leaves such files, and so do copying by hand and installers that write no list.
"""

import glob
import os
import re
from pathlib import Path
from typing import Collection, Iterator, List, Set

from envdoctor.apply.package_files import CONDA_SITES, files_of, inventory, listed_in, walk
from envdoctor.formats.text import read_text
from envdoctor.model.python import canonical_name, python_name

# Where an installer puts scripts, relative to site-packages: on POSIX, on Windows, and for a user.
SCRIPT_FOLDERS = ("../../../bin", "../../Scripts", "../Scripts")
VENV = "../.." if os.name == "nt" else "../../.."
DATA_FOLDERS = ("share", "etc")
LARGEST_SCRIPT = 2**18  # Windows has a launcher of about 100 KB for each


def _scripts(site: str) -> Iterator[str]:
    if not site.endswith("-packages"):
        return
    for folder in map(os.path.normpath, SCRIPT_FOLDERS):
        for path in Path(site, folder).glob("*"):
            if not path.is_symlink() and path.is_file() and path.stat().st_size < LARGEST_SCRIPT:
                yield os.path.join(folder, path.name)


def _in_site(site: str, at_risk: Collection[str]) -> Iterator[str]:
    records = inventory(site, conda=False)
    # A package without a list can be as large as torch. It is safe while it is not replaced.
    spared = {
        top
        for record, name in records.items()
        if name not in at_risk and not Path(site, record, "RECORD").exists()
        for top in read_text(Path(site, record, "top_level.txt")).split()
    }
    for top in os.listdir(site) if os.path.isdir(site) else ():
        if not top.startswith("~") and top not in records and top not in spared:
            yield from _below(site, top)
    yield from _scripts(site)
    if Path(site, VENV, "pyvenv.cfg").exists():  # elsewhere, these hold much besides Python's files
        for name in DATA_FOLDERS:
            yield from walk(site, os.path.normpath(f"{VENV}/{name}"))


def _below(folder: str, name: str) -> Iterator[str]:
    path = Path(folder, name)
    return walk(folder, name) if path.is_dir() and not path.is_symlink() else iter([name])


def _in_conda_prefix(prefix: str, at_risk: Collection[str]) -> Iterator[str]:
    """Yield the files of the Python packages that have the name of a conda package at risk."""
    names = set(map(python_name, at_risk))
    sites = (glob.glob(os.path.join(glob.escape(prefix), site)) for site in CONDA_SITES)
    real = os.path.realpath(prefix)
    for site in {os.path.realpath(site) for found in sites for site in found}:
        for top in os.listdir(site):
            if canonical_name(re.split(r"[-.]", top)[0]) in names:
                yield from _below(prefix, os.path.relpath(os.path.join(site, top), real))


def empty_folders(folder: str) -> Iterator[str]:
    """Yield the empty folders, which removing a package's files from them would delete."""
    for name in walk(folder):
        path = os.path.join(folder, name)
        if name != os.curdir and os.path.isdir(path) and not os.path.islink(path):
            yield name
    for prefix in (os.path.join("..", ".."), os.path.join("..", "..", "..")):
        headers = os.path.join(folder, prefix, "include")
        is_venv = os.path.exists(os.path.join(folder, prefix, "pyvenv.cfg"))
        if is_venv and os.path.isdir(headers) and not os.listdir(headers):
            yield os.path.join(prefix, "include")


def unlisted_files(folder: str, conda: bool, at_risk: Collection[str]) -> List[str]:
    """Return the files, as paths relative to a site-packages folder or a conda prefix."""
    listed: Set[str] = set()
    for record, name in inventory(folder, conda).items():
        listed.update(files_of(folder, record) if name in at_risk else listed_in(folder, record))
    found = _in_conda_prefix(folder, at_risk) if conda else _in_site(folder, at_risk)
    others = (file for file in found if file not in listed and "__pycache__" not in file)
    paths = ((file, os.path.join(folder, file)) for file in others)
    return [file for file, path in paths if os.path.isfile(path) or os.path.islink(path)]
