"""Small projects with each kind of obstacle, set up from a local index."""

import os
import socket
import sys
import zipfile

import pytest

from tests.clone.projects import APPLY, cautions, fix, locked, project
from tests.support.helpers import (
    UV,
    envdoctor,
    fingerprint,
    make_venv,
    need,
    run,
    write,
)
from tests.support.wheels import publish

pytestmark = pytest.mark.slow


def test_an_empty_environment_is_filled_and_undo_empties_it(shelf, tmp_path):
    """A +cu pin, conda's name, an undeclared import, a package that will not install, a src/."""
    for version, day in (("5.0", "2023-01-01"), ("9.0", "2025-06-01")):
        shelf.release("pyyaml", version, module="yaml", date=day)
    with_header = {"extra/__init__.py": "", "extra-1.0.data/headers/extra.h": ""}
    with_header["extra-1.0.data/data/lib/extra/extra.so"] = ""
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


def test_a_package_that_needs_torchvision_gets_a_torch_that_has_one(shelf):
    shelf.release("torchvision", "0.15.2", "", "torch==2.0.1", date="2023-05-08")
    shelf.release("timm", "1.0", "", "torchvision", date="2023-01-01")
    project("import timm", README_md="A model.")
    install = fix(shelf.python).json["fixes"][0]["steps"][0]["description"]
    assert "torch 2.0.1, timm 1.0, torchvision 0.15.2" in install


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
