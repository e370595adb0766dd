"""What is tried after the job has failed in the first environment, and when that ends."""

import textwrap
from pathlib import Path

import pytest

from tests.clone.projects import APPLY, fix, locked, project

pytestmark = pytest.mark.slow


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
    script = "import torch\ntry:\n    [][0]\nexcept IndexError:\n    raise OSError('Add images')\n"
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


def test_missing_data_keeps_the_environment_and_is_not_ready(shelf):
    """The job imports one package only at run time, which the rehearsal shows."""
    shelf.release("tqdm", "4.0", date="2022-06-01")
    script = "import os, torch\nif os.getpid() % 1 == 0:\n    import tqdm\nopen('data/train.csv')\n"
    project(script, README_md="A model.")
    fixed = fix(shelf.python, *APPLY, "--rehearse")
    assert (fixed.status, fixed.json["verdict"]) == (1, "blocked")
    assert "data/train.csv" in str(fixed.json["findings"])
    assert shelf.versions() == {"torch": "2.5.1", "tqdm": "4.0"} and len(locked()) == 2


def test_a_vague_error_starts_no_search_while_an_input_is_missing(shelf):
    for version, day in (("3.0", "2020-01-01"), ("4.0", "2022-06-01")):
        shelf.release("tqdm", version, "def show(): raise RuntimeError('empty')", date=day)
    parse = "import argparse\np = argparse.ArgumentParser()\np.add_argument('--train_data')\n"
    project(f"import torch, tqdm\n{parse}p.parse_args()\ntqdm.show()", README_md="A model.")
    fixed = fix(shelf.python, *APPLY, "--rehearse", arguments=["--train_data=./data/training"])
    assert "Trial 2" not in fixed.err and "job.path-missing" in fixed.ids("error"), fixed
    assert "Supply it" in str(fixed.json["fixes"])
