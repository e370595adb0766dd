"""A local index with two releases of a stand-in for torch."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.shelf import Shelf


@pytest.fixture
def shelf(tmp_path, monkeypatch):
    made = Shelf(tmp_path, monkeypatch)
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    for name in ("CONDA_EXE", "MAMBA_EXE"):
        monkeypatch.setenv(name, "/bin/false")  # so that no interpreter is fetched
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:/usr/bin:/bin")
    made.pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path / "pyenv"))
    for version, day, code in (("2.0.1", "2023-05-08", "old = 1"), ("2.5.1", "2024-10-29", "")):
        made.release("torch", version, code, date=day)
    return made
