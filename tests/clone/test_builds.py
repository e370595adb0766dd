"""Packages without wheels, and modules that the project's own setup.py makes."""

import shutil
import sys
from datetime import date
from pathlib import Path

import pytest

from tests.clone.projects import APPLY, cautions, fix, locked, project
from tests.support.helpers import (
    envdoctor,
    fingerprint,
    need,
    site_of,
    write,
)

pytestmark = pytest.mark.slow


def test_a_source_archive_is_built_only_with_consent_and_in_the_sandbox(shelf):
    shelf.source_release("helper", "1.0", "")
    project("import torch, helper", requirements_txt="helper\n")
    refused = fix(shelf.python, *APPLY)
    assert refused.statuses == [("torch.missing", "unsafe", "skipped")]
    assert "There is no wheel of helper" in cautions(refused)
    fixed = fix(shelf.python, *APPLY, "--unsafe")
    assert fixed.status == 0 and shelf.runs() and not shelf.marker.exists(), fixed


def test_archives_whose_builds_need_torch_get_the_one_that_is_chosen(shelf):
    """One imports torch and one asks for it. The job never imports the last two."""
    shelf.release("base", "1.0", date="2023-01-01")
    shelf.source_release("scatter", "1.0", "import base", "base", setup="from torch import old")
    shelf.source_release("sparse", "1.0", "", setup="from torch import old", builds_with=["torch"])
    shelf.source_release("plugin", "1.0", "")
    shelf.source_release("broken", "1.0", "", setup="1 / 0")
    listed = "torch==2.0.1\nscatter\nsparse\nplugin\nbroken\n"
    project("import torch, scatter, sparse", requirements_txt=listed)
    fixed = fix(shelf.python, *APPLY, "--unsafe")
    assert fixed.status == 0 and shelf.runs() and not shelf.marker.exists(), fixed
    assert locked() == ["base==1.0", "plugin==1.0", "torch==2.0.1"]
    assert '--no-build-isolation "scatter==1.0"' in Path("requirements.lock").read_text()
    assert "broken is left out, because it fails to build" in cautions(fixed)
    assert "Trial 2" not in fixed.err


WRITES_ITS_VERSION = "open('timm/version.py', 'w').write('number = 1')\nopen({!r}, 'w')\n"
COMPILES = """
from setuptools import Extension, setup
setup(name="timm", packages=["timm"], ext_modules=[Extension("timm.version", ["version.c"])])
"""
EXTENSION = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "version"};
PyMODINIT_FUNC PyInit_version(void) { return PyModule_Create(&module); }
"""


@pytest.mark.parametrize("setup", [WRITES_ITS_VERSION, COMPILES], ids=["written", "compiled"])
def test_a_module_that_the_projects_setup_makes_is_built_in_the_sandbox(shelf, setup):
    """The index has a package of the project's name, which must not take the project's place."""
    if setup is COMPILES:
        need(shutil.which("cc"), "this needs a C compiler")
        for part in ("setuptools", "_distutils_hack", "distutils-precedence.pth"):
            (shelf.site / part).symlink_to(site_of(sys.prefix) / part)
    shelf.release("timm", "1.0", {"timm/__init__.py": "", "timm/version.py": ""})
    shelf.install("torch==2.5.1")
    write("timm/__init__.py", "from .version import *")
    write("setup.py", setup.format(str(shelf.marker)) if setup is WRITES_ITS_VERSION else setup)
    write("version.c", EXTENSION)
    project("import torch, timm")
    before = fingerprint(".")
    refused = fix(shelf.python, *APPLY, "--rehearse")
    assert refused.statuses == [("job.import-path", "unsafe", "skipped")], refused
    fixed = fix(shelf.python, *APPLY, "--rehearse", "--unsafe")
    assert fixed.statuses[:1] == [("job.import-path", "unsafe", "verified")], fixed
    assert shelf.runs() and "timm" not in shelf.versions() and not shelf.marker.exists()
    assert len(fingerprint(".")) == len(before) + 1
    assert envdoctor("undo").status == 0 and fingerprint(".") == before


@pytest.mark.parametrize("imported, is_listed", [("os, setuptools", True), ("torch", False)])
def test_the_lock_file_lists_the_project_only_if_an_installer_can_build_it(
    shelf, imported, is_listed
):
    write("src/lab/__init__.py", "")
    write("setup.py", f"import {imported}")
    project("import torch, lab")
    assert fix(shelf.python, *APPLY).status == 0
    assert ("-e ." in locked()) == is_listed


def test_an_extra_that_cannot_be_built_is_left_out(shelf):
    extra = 'mujoco; extra == "mujoco"\nProvides-Extra: mujoco'
    shelf.release("gym", "0.9", "", date="2020-01-01")
    shelf.release("gym", "0.26", "", extra, date="2022-10-01")
    shelf.source_release("mujoco", "1.0", "", setup="1 / 0")
    project("import torch, gym", date.today(), requirements_txt="gym[mujoco]\n")
    fixed = fix(shelf.python, *APPLY, "--unsafe")
    assert fixed.status == 0 and locked() == ["gym==0.26", "torch==2.5.1"], fixed
    assert "gym is installed without its extras (mujoco)" in cautions(fixed)
