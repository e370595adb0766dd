"""What a project needs, from each kind of file. No index is asked."""

import os
import sys
import time
from datetime import date

import pytest

from envdoctor.clone import eras
from envdoctor.clone.declared import declared_for
from envdoctor.clone.handover import activation
from envdoctor.clone.imports import Imported
from envdoctor.clone.resolver import FAILED_BUILD, MENTION, TOO_NEW, UNDATED
from envdoctor.clone.wants import Need, wants_of
from envdoctor.job.launch.command import parse_launch
from envdoctor.model.python import Interpreter
from envdoctor.model.settings import Target
from envdoctor.model.shell import Shell
from tests.support.helpers import write

FREEZE = "".join(f"filler{n}==1.0\n" for n in range(30))


def declared(files):
    for name, text in {"train.py": "", **files}.items():
        write(name, text)
    target = Target(sys.executable, 0, "linux", os.getcwd(), {})
    return declared_for(parse_launch(["python", "train.py"]), target, Interpreter("", "3.8.10"))


def wanted(files, *modules, elsewhere=()):
    anywhere = frozenset((*modules, *elsewhere))
    wants = wants_of(declared(files), Imported((), modules, True, anywhere, (), frozenset()))
    marks = {Need.ESSENTIAL: "", Need.IF_POSSIBLE: "?"}
    return {marks[w.need] + w.name + w.specifier for w in wants.values() if w.need in marks}


@pytest.mark.parametrize(
    "files, expected",
    [
        ({"README.md": "A model."}, {"torch", "pyyaml"}),
        (
            {"requirements.txt": "python==3.6.12\npytorch==1.3.1\nblack\ntyping\nnvidia-nccl-cu12"},
            {"torch==1.3.1", "pyyaml", "?black"},
        ),
        (
            {"requirements.txt": "pytorch=1.7.1=py3.8_cuda11\nmkl=2020=0\npyyaml=5.3=py38\n"},
            {"torch==1.7.1.*", "pyyaml==5.3.*"},
        ),
        (
            {"requirements.txt": FREEZE + "PyYAML==5.1\nscipy==1.4\ntensorflow==2.0\n"},
            {"torch", "pyyaml==5.1", "?scipy==1.4"},
        ),
        (
            {"setup.py": "open('ran', 'w')\nsetup(install_requires=['torch>=1.6', 'tqdm'])"},
            {"torch>=1.6", "pyyaml", "?tqdm"},
        ),
        (
            {
                "pyproject.toml": '[tool.poetry.dependencies]\ntorch = "^1.10"\n',
                "poetry.lock": '[[package]]\nname = "torch"\nversion = "1.12.1"\n'
                '[[package]]\nname = "six"\nversion = "1.0"\n',
            },
            {"torch==1.12.1", "pyyaml"},
        ),
        (
            {"conda_env.yml": "dependencies:\n- pip:\n  - torch==1.8.1\n", "env.yaml": "steps: 3"},
            {"torch==1.8.1", "pyyaml"},
        ),
        (
            {"Pipfile.lock": '{"default": {"pyyaml": {"version": "==6.0"}}}'},
            {"torch", "pyyaml==6.0"},
        ),
        ({"uv.lock": "package = [1", "Pipfile.lock": "[]"}, {"torch", "pyyaml"}),
        (
            {"requirements.txt": "tqdm", "environment.yml": "dependencies:\n- pytorch=1.8\n"},
            {"torch==1.8.*", "pyyaml", "?tqdm"},
        ),
        (
            {
                "README.md": "```\n$ pip install torch==1.10.2+cu113 \\\n  scipy jupyter -f "
                "https://download.pytorch.org/whl/torch_stable.html\n```\nIt needs `pyyaml==5.4`."
            },
            {"torch==1.10.2+cu113", "pyyaml==5.4", "?scipy"},
        ),
        (
            {"INSTALL.md": "conda install pytorch==1.7.1 cudatoolkit=11.0 -c pytorch && ls"},
            {"torch==1.7.1", "pyyaml"},
        ),
    ],
)
def test_what_is_wanted(files, expected):
    assert wanted(files, "torch", "yaml", elsewhere=["scipy.io"]) == expected
    assert not os.path.exists("ran")


def test_a_name_that_is_only_imported_is_never_installed():
    assert wanted({"README.md": ""}, "labtools", "clip") == {"torch"}
    assert wanted({"README.md": "pip install labtools"}, "labtools") == {"torch", "labtools"}


@pytest.mark.parametrize(
    "text, is_named",
    [
        ("## Requirements\n\n- Python 3.6\n- labtools\n", True),
        ("Dependencies\n---\n```\nlabtools      1.5.0\n```\n", True),
        ("### Prerequisites\n1. `labtools` (>= 0.4)\n", True),
        ("# Packages\n| labtools | 1.2 |\n", True),
        ("## Requirements\n- [labtools](https://example.org/labtools)\n", False),
        ("## Requirements\nlabtools is ours, so ask for a copy.\n", False),
        ("## Requirements\n- torch\n## Folders\n- labtools\n", False),
    ],
)
def test_a_readme_may_list_a_package_without_an_install_line(text, is_named):
    assert ("labtools" in wanted({"README.md": text}, "labtools")) == is_named


def test_what_a_module_of_torch_needs_is_wanted():
    assert wanted({}, "torch.utils.tensorboard") == {"torch", "tensorboard"}


def test_the_python_and_the_indexes_that_a_project_names():
    found = declared(
        {
            "requirements.txt": "-f https://download.pytorch.org/whl/torch_stable.html\n"
            "--extra-index-url https://lab.example/simple\n# -i https://old.example\ntorch\n",
            "pyproject.toml": '[project]\nrequires-python = "<3.10"\n'
            '[[tool.uv.index]]\nurl = "https://uv.example/simple"\n',
            "README.md": "conda create -n lab python=3.7\ncurl -f https://data.example/x\n",
        }
    )
    assert [(each.url, str(each.location)) for each in found.indexes] == [
        ("https://lab.example/simple", "requirements.txt:2"),
        ("https://uv.example/simple", "pyproject.toml:4"),
    ]
    assert (str(found.python), found.pythons) == ("3.7", "<3.10")


@pytest.mark.parametrize(
    "unit", ["pip install ", "a", "a==", "-f ", "`a` was filtered by ", "\\\n"]
)
def test_hostile_text_is_read_quickly(unit):
    text, began = unit * (200_000 // len(unit)), time.process_time()
    declared({"README.md": text})
    for pattern in (MENTION, TOO_NEW, UNDATED, FAILED_BUILD):
        pattern.findall(text)
    assert time.process_time() - began < 3


def test_first_guesses_from_a_date():
    guesses = [
        (eras.torch_at(day), str(eras.python_at(day)))
        for day in map(date.fromisoformat, ("2019-01-01", "2022-05-01", "2024-11-20"))
    ]
    assert guesses == [("1.7.1", "3.8"), ("1.11.0", "3.8"), ("2.5.1", "3.11")]
    assert eras.torch_at(date(2099, 1, 1)) is None


@pytest.mark.parametrize(
    "shell, line",
    [("bash", "source .venv/bin/activate"), ("fish", "source .venv/bin/activate.fish")],
)
def test_the_line_that_activates(shell, line):
    assert activation(os.path.abspath(".venv"), Shell(shell)) == line
