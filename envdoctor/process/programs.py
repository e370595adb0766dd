"""Finds a program by its name."""

import os
import shutil
import sys
from typing import Optional


def on_path(name: str, search: Optional[str]) -> Optional[str]:
    """Find a program as shutil.which does, but never in Windows's working folder."""
    if sys.platform != "win32" or os.path.dirname(name):
        return shutil.which(name, path=search)
    folders = (os.environ.get("PATH", "") if search is None else search).split(os.pathsep)
    endings = [""] if os.path.splitext(name)[1].lower() == ".exe" else [".exe", ".bat", ".cmd"]
    paths = (os.path.join(folder, name + end) for folder in folders if folder for end in endings)
    return next(filter(os.path.isfile, paths), None)


def own_uv() -> Optional[str]:
    """Return the uv that is installed with envdoctor, whether or not it is on PATH."""
    try:
        from uv import find_uv_bin

        return str(find_uv_bin())
    except (ImportError, FileNotFoundError):
        return None
