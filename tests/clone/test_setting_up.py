"""Small projects with each kind of obstacle, set up from a local index."""

import os
import shutil
import socket
import subprocess
import sys
import textwrap
import zipfile
from datetime import date
from pathlib import Path

import pytest

from tests.support.helpers import (
    UV,
    envdoctor,
    fingerprint,
    make_venv,
    need,
    run,
    site_of,
    write,
)
from tests.support.shelf import Shelf
from tests.support.wheels import publish

pytestmark = pytest.mark.slow

# The torch on this index is a few lines, so the checks that would use it are left out.
CHECKS = ("--only", "torch.missing", "--only", "packages.missing", "--only", "job")
CHECKS += ("--only", "packages.incompatible", "--gpus", "0")
APPLY = ("--apply", "--yes", "--no-bench")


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


def project(script, day="2024-12-01", **files):
    for name, text in {"train.py": script, **files}.items():
        write(name.replace("_txt", ".txt").replace("_md", ".md"), text)
    dated = {"GIT_COMMITTER_DATE": f"{day}T12:00:00Z"}
    who = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    for words in (("init",), ("add", "."), (*who, "commit", "-m", "all")):
        subprocess.run(
            ["git", *words], env={**os.environ, **dated}, capture_output=True, check=True
        )


def fix(python, *options, script="train.py"):
    return envdoctor("fix", *CHECKS, "--python", python, *options, "--", "python", script)


def locked(name="requirements.lock"):
    return [line for line in Path(name).read_text().splitlines() if not line.startswith("#")]


def cautions(result):
    return "\n".join(result.json["fixes"][0]["cautions"])


def test_an_empty_environment_is_filled_and_undo_empties_it(shelf, tmp_path):
    """A +cu pin, conda's name, an undeclared import, a package that will not install, a src/."""
    for version, day in (("5.0", "2023-01-01"), ("9.0", "2025-06-01")):
        shelf.release("pyyaml", version, module="yaml", date=day)
    with_header = {"extra/__init__.py": "", "extra-1.0.data/headers/extra.h": ""}
    shelf.release("extra", "1.0", with_header, date="2023-01-01")
    with zipfile.ZipFile(next((shelf.index / "extra").glob("*.whl")), "a") as wheel:
        wheel.writestr("extra.libs/", "")  # an empty folder, which no RECORD lists
    shelf.source_release("unused", "1.0", "")
    write("src/lab/__init__.py", "import yaml\n")
    write("setup.py", "open('ran', 'w')\n")
    write("requirements.lock", "# mine\n")
    project("import torch, lab", requirements_txt="pytorch==2.0.1+cu118\nextra\nunused\ngone\n")
    before = fingerprint("."), shelf.files()

    plan = fix(shelf.python)
    (planned,) = plan.json["fixes"]
    assert planned["safety"] == "safe" and "Python 3" in planned["summary"]
    install = planned["steps"][0]
    assert install["download_bytes"] and not any(step["diff"] for step in planned["steps"])
    assert install["description"] == "Install 3 packages: torch 2.0.1, extra 1.0, pyyaml 5.0"
    assert "unused is left out" in cautions(plan) and "gone is left out" in cautions(plan)
    assert (fingerprint("."), shelf.files()) == before

    fixed = fix(shelf.python, *APPLY)
    assert (fixed.status, fixed.statuses) == (0, [("torch.missing", "safe", "verified")])
    assert fixed.json["python"] == str(shelf.python) and not fixed.json["activate"]
    assert shelf.runs() and not shelf.marker.exists() and not os.path.exists("ran")
    assert locked() == [] and fixed.json["lock_file"].endswith("requirements-2.lock")
    assert locked("requirements-2.lock") == ["extra==1.0", "pyyaml==5.0", "torch==2.0.1"]
    other = make_venv(tmp_path / "other", pip=True) / "bin/python"
    for installer in ((other, "-m", "pip"), (UV, "pip")):
        where = ("--python", other, "-i", shelf.index.as_uri()) if installer[0] == UV else ()
        assert (
            run(*installer, "install", "--dry-run", *where, "-r", "requirements-2.lock").status == 0
        )

    assert envdoctor("undo").status == 0
    assert (fingerprint("."), shelf.files()) == before


def test_the_systems_python_gets_a_new_environment_once(shelf):
    system = os.path.realpath(sys.executable)
    need(run(system, "-c", "import torch").status, "the base interpreter has torch")
    write(".venv/notes", "mine")
    project("import torch", README_md="A model.")
    before = fingerprint(".")

    fixed = fix(system, *APPLY)
    assert fixed.status == 0 and fixed.json["python"] == os.path.abspath(".venv-2/bin/python")
    assert run("bash", "-c", f"{fixed.json['activate']} && python train.py").status == 0
    assert run(system, "-c", "import torch").status

    again = fix(system, *APPLY)
    assert (again.status, again.statuses, again.json["run"]) == (0, [], None)
    assert again.json["python"] == fixed.json["python"]

    write(".venv-2/results.csv", "1")
    refused = envdoctor("undo")
    assert refused.status == 1 and "results.csv" in refused.out
    os.unlink(".venv-2/results.csv")
    assert envdoctor("undo").status == 0 and fingerprint(".") == before


def test_the_code_is_older_than_its_last_commit(shelf):
    """The job needs a name that torch dropped, and one that a library dropped."""
    shelf.release("tqdm", "3.9", "old = 1", date="2022-01-01")
    shelf.release("tqdm", "4.0", "", date="2022-06-01")
    # uv would take this one, and pip would then refuse the lock file.
    shelf.release(
        "tqdm", "3.9.1", "old = 1", "torch\nRequires-Python: >=3.6,<3.7", date="2022-02-01"
    )
    script = "from torch import old\nfrom tqdm import old\n"
    project(script, README_md="A model.")
    fixed = fix(shelf.python, *APPLY)
    assert fixed.status == 0 and locked() == ["torch==2.0.1", "tqdm==3.9"], fixed
    assert Path("train.py").read_text() == script


def test_a_pin_gives_way_only_with_consent_and_with_a_reason(shelf):
    for version in ("1.0", "1.2.5", "3.0"):
        shelf.release("helper", version, date="2023-01-01")
    project("import torch, helper", requirements_txt="torch==1.99.0\nhelper==1.2.3\n")
    refused = fix(shelf.python, *APPLY)
    assert refused.statuses == [("torch.missing", "unsafe", "skipped")] and not shelf.versions()
    assert (
        "requirements.txt:2 asks for helper==1.2.3, but the index does not have it. "
        "helper 1.2.5 takes its place."
    ) in cautions(refused)
    assert "requirements.txt:1 asks for torch==1.99.0" in cautions(refused)


def test_a_pin_that_needs_an_older_python_gets_one(shelf, tmp_path):
    old = sorted(shelf.pyenv.glob("versions/3.8.*"))
    need(old and sys.version_info >= (3, 9), "this needs a Python 3.8 from pyenv")
    (tmp_path / "pyenv/versions").mkdir(parents=True)
    (tmp_path / "pyenv/versions" / old[0].name).symlink_to(old[0])
    shelf.release("torch", "1.7.1")
    wheel = next((shelf.index / "torch").glob("*1.7.1*"))
    wheel.rename(wheel.with_name("torch-1.7.1-cp38-none-any.whl"))
    write(
        shelf.index / "torch/index.html",
        "".join(f'<a href="{p.name}">x</a>' for p in wheel.parent.glob("*.whl")),
    )
    project("import torch", "2021-01-01", requirements_txt="torch==1.7.1\n")
    before = shelf.files()
    fixed = fix(shelf.python, *APPLY)
    assert fixed.statuses == [("torch.missing", "safe", "verified")], fixed
    assert run(fixed.json["python"], "-V").out.startswith("Python 3.8")
    assert locked() == ["torch==1.7.1"] and shelf.files() == before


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


def test_a_package_that_needs_torchvision_gets_a_torch_that_has_one(shelf):
    shelf.release("torchvision", "0.15.2", "", "torch==2.0.1", date="2023-05-08")
    shelf.release("timm", "1.0", "", "torchvision", date="2023-01-01")
    project("import timm", README_md="A model.")
    install = fix(shelf.python).json["fixes"][0]["steps"][0]["description"]
    assert "torch 2.0.1, timm 1.0, torchvision 0.15.2" in install


@pytest.mark.parametrize("imported, is_listed", [("os, setuptools", True), ("torch", False)])
def test_the_lock_file_lists_the_project_only_if_an_installer_can_build_it(
    shelf, imported, is_listed
):
    write("src/lab/__init__.py", "")
    write("setup.py", f"import {imported}")
    project("import torch, lab")
    assert fix(shelf.python, *APPLY).status == 0
    assert ("-e ." in locked()) == is_listed


def test_a_system_library_that_a_wheel_supplies_is_added(shelf):
    loads = """
        import importlib.util
        if not importlib.util.find_spec("mpich"):
            raise ImportError("libmpi.so.40: cannot open shared object file")
    """
    shelf.release("mpi4py", "4.1", textwrap.dedent(loads), date="2024-01-01")
    shelf.release("mpich", "0.0.0", module="placeholder", date="2020-01-01")
    shelf.release("mpich", "4.3", date="2025-06-01")
    project("import torch, mpi4py", README_md="A model.")
    assert fix(shelf.python, *APPLY).status == 0 and "mpich==4.3" in locked()


def test_an_error_that_the_job_raises_on_purpose_ends_the_search(shelf):
    script = "import torch\nraise RuntimeError('Put your images in imgs')\n"
    project(script, README_md="A model.")
    fixed = fix(shelf.python, *APPLY, "--rehearse")
    assert "Trial 2" not in fixed.err and locked() == ["torch==2.5.1"], fixed


def test_a_failure_in_the_handler_of_an_error_is_not_progress(shelf):
    shelf.release("torch", "2.5.1", "class OutOfMemoryError(Exception): ...", date="2024-10-29")
    script = "import torch\ntry:\n    [] < 1\nexcept torch.OutOfMemoryError:\n    pass\n"
    project(script, README_md="A model.")
    fixed = fix(shelf.python, *APPLY, "--rehearse")
    assert "torch 2.0.1" in fixed.err and locked() == ["torch==2.5.1"], fixed


def test_a_library_goes_back_to_the_time_of_the_one_that_needs_it(shelf):
    for version, day, code in (("0.14", "2019-07-01", "tags = 1"), ("0.26", "2022-10-01", "")):
        shelf.release("gym", version, code, date=day)
    shelf.release("roboschool", "1.0", "from gym import tags", "gym", date="2019-08-01")
    project("import torch, roboschool", requirements_txt="roboschool\n")
    fixed = fix(shelf.python, *APPLY)
    assert fixed.status == 0 and "gym==0.14" in locked() and "Trial 3" not in fixed.err, fixed


def test_an_extra_that_cannot_be_built_is_left_out(shelf):
    extra = 'mujoco; extra == "mujoco"\nProvides-Extra: mujoco'
    shelf.release("gym", "0.9", "", date="2020-01-01")
    shelf.release("gym", "0.26", "", extra, date="2022-10-01")
    shelf.source_release("mujoco", "1.0", "", setup="1 / 0")
    project("import torch, gym", date.today(), requirements_txt="gym[mujoco]\n")
    fixed = fix(shelf.python, *APPLY, "--unsafe")
    assert fixed.status == 0 and locked() == ["gym==0.26", "torch==2.5.1"], fixed
    assert "gym is installed without its extras (mujoco)" in cautions(fixed)


@pytest.mark.parametrize("error", ["No supported gpu backend found!", "Something else"])
def test_a_package_that_was_absent_stays_although_an_earlier_line_then_fails(shelf, error):
    script = f"import torch\nint({error!r},\n  *eval('__import__(\"tqdm\")').__all__)"
    shelf.release("tqdm", "4.0", "__all__ = []", date="2022-06-01")
    project(script, README_md="A model.")
    fixed = fix(shelf.python, *APPLY, "--rehearse")
    assert [each[0] for each in fixed.statuses if each[2] == "verified"] == ["torch.missing"]
    assert "tqdm" in shelf.versions() and ("Trial 3" in fixed.err) == ("gpu" not in error)


def test_a_wrong_pin_gives_way_before_another_torch_is_downloaded(shelf):
    shelf.release("gym", "0.25", "seed = 1", date="2022-07-01")
    shelf.release("gym", "0.26", "", date="2022-10-01")
    project("import torch\nfrom gym import seed", requirements_txt="gym==0.26\n")
    fixed = fix(shelf.python, *APPLY, "--unsafe", "--only", "packages.requirement-mismatch")
    assert fixed.status == 0 and locked() == ["gym==0.25", "torch==2.5.1"], fixed
    assert "torch 2.0.1" not in fixed.err
    (mismatch,) = fixed.json["findings"]
    assert not mismatch["commands"] and "Leave the environment" in mismatch["remedy"]


def test_a_library_in_pure_python_may_be_older_than_the_python(shelf):
    """Nothing in the job shows which release it needs, so the project's date has to decide."""
    shelf.release("timm", "0.3", date="2020-11-01")
    shelf.release("timm", "0.4", date="2021-04-01")
    project("import torch, timm", "2020-12-01", README_md="A model.")
    assert "timm 0.3" in fix(shelf.python).json["fixes"][0]["steps"][0]["description"]


def test_the_projects_index_is_shown_and_used_only_with_consent(shelf, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://me:secret@127.0.0.1:{server.getsockname()[1]}/simple"
        project("import torch, helper", requirements_txt=f"--extra-index-url {url}\nhelper\n")
        for result in (fix(shelf.python, "--unsafe"), fix(shelf.python, *APPLY)):
            assert "requirements.txt:1 names the index http://****@127" in cautions(result)
            assert "secret" not in result.out + result.err and result.status == 1
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    publish(tmp_path / "lab", "helper", "1.0", {"helper.py": ""})
    write("requirements.txt", f"--extra-index-url {(tmp_path / 'lab').as_uri()}\nhelper\n")
    fixed = fix(shelf.python, *APPLY, "--unsafe")
    assert fixed.status == 0 and locked()[0].startswith("--extra-index-url file:"), fixed


def test_a_package_from_an_address_is_never_taken_from_the_index(shelf, tmp_path):
    shelf.source_release("helper", "1.0", "ours = 1")
    archive = (shelf.index / "helper/helper-1.0.tar.gz").rename(tmp_path / "helper-1.0.tar.gz")
    shelf.release("helper", "1.0", "raise SystemExit('a stranger')")
    project(
        "import torch\nfrom helper import ours", requirements_txt=f"helper @ {archive.as_uri()}"
    )
    fixed = fix(shelf.python, *APPLY, "--unsafe")
    assert fixed.status == 0 and shelf.runs() and not shelf.marker.exists(), fixed
    assert "takes helper from file:" in fixed.err and f"helper @ {archive.as_uri()}" in locked()


def test_missing_data_keeps_the_environment_and_is_not_ready(shelf):
    """The job imports one package only at run time, which the rehearsal shows."""
    shelf.release("tqdm", "4.0", date="2022-06-01")
    script = "import os, torch\nif os.getpid() % 1 == 0:\n    import tqdm\nopen('data/train.csv')\n"
    project(script, README_md="A model.")
    fixed = fix(shelf.python, *APPLY, "--rehearse")
    assert (fixed.status, fixed.json["verdict"]) == (1, "blocked")
    assert "data/train.csv" in str(fixed.json["findings"])
    assert shelf.versions() == {"torch": "2.5.1", "tqdm": "4.0"} and len(locked()) == 2


def test_what_cannot_be_had_is_not_ready_and_gets_no_lock_file(shelf):
    shelf.release("labtools", "1.0")  # a stranger's, which no file of the project names
    project("import torch, labtools", requirements_txt="torch\nextra\n")
    fixed = fix(shelf.python, *APPLY, "--unsafe")
    assert fixed.status == 1 and fixed.ids("error") == ["packages.missing"]
    assert "labtools" not in shelf.versions() and not os.path.exists("requirements.lock")


def test_an_environment_in_use_is_not_changed_for_the_project(shelf):
    """One has a package that another needs, and then also a torch that the job cannot use."""
    for version in ("1.0", "2.0"):
        shelf.release("base", version, date="2023-01-01")
    shelf.release("tool", "1.0", "", "base>=2")
    shelf.install("base==2.0", "tool==1.0")
    project("from torch import old\nimport base", requirements_txt="torch==2.0.1\nbase==1.0\n")
    assert "new environment" in fix(shelf.python).json["fixes"][0]["summary"]
    shelf.install("torch==2.5.1")
    before = shelf.files()
    fixed = fix(shelf.python, *APPLY, "--unsafe")
    assert fixed.status == 0 and fixed.json["activate"] and shelf.files() == before, fixed


@pytest.mark.torch
def test_the_gpu_overrules_the_pin_and_the_job_takes_a_step(machine, tmp_path, monkeypatch):
    usual = tmp_path / "usual"
    publish(usual, "helper", "1.0", {"helper.py": ""})
    monkeypatch.setenv("PIP_INDEX_URL", usual.as_uri())
    script = (
        "import helper, torch\nweight = torch.ones(1, requires_grad=True)\n"
        "optimizer = torch.optim.SGD([weight], lr=0.1)\nweight.sum().backward()\noptimizer.step()\n"
    )
    project(script, requirements_txt="torch==2.7.1+cu118\nhelper\n")
    sim = machine("blackwell", None)
    options = (
        *APPLY,
        "--only",
        "torch.missing",
        "--only",
        "job.own-error",
        "--rehearse",
        "--unsafe",
    )
    fixed = sim.envdoctor("fix", *options, "--", "python", "train.py")
    assert (fixed.status, fixed.json["checked"]["reach"]) == (0, "step"), fixed
    assert sim.packages() in (["torch-2.7.1+cu128"], ["torch-2.7.1+cu130"])
    assert "torch==2.7.1+cu118" in cautions(fixed)
