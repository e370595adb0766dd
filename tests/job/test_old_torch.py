"""The rehearsal's hooks must not fail on a torch that lacks a newer function."""

import sys

from tests.support.helpers import envdoctor, write


def test_a_torch_without_start_processes_runs_one_rank():
    write("old/torch/__init__.py", "__version__ = '1.0.1'")
    write("old/torch/multiprocessing/__init__.py", "from .spawn import spawn")
    write(
        "old/torch/multiprocessing/spawn.py",
        """
        def _wrap(fn, index, args, errors): ...
        def spawn(fn, args=(), nprocs=1, join=True):
            raise ValueError(f"started {nprocs} rank")
        """,
    )
    write("train.py", "import torch.multiprocessing as mp\nmp.spawn(print, nprocs=4)")
    job = ("--", "PYTHONPATH=old", sys.executable, "train.py")
    tried = envdoctor("check", "--rehearse", "--quick", "--gpus", "0", "--only", "job", *job)
    assert "started 1 rank" in tried.out, tried


def test_a_torch_without_the_newer_loader_hub_and_cuda_functions_takes_its_step():
    write("old/torch/__init__.py", "__version__ = '1.1.0'\nfrom . import autograd, cuda, hub")
    write("old/torch/cuda.py", "_initialized = False")
    write("old/torch/hub.py", "def urlopen(): ...")
    write("old/torch/autograd.py", "def backward(): ...\ndef grad(): ...")
    write("old/torch/utils/data/dataloader.py", "class DataLoader: ...")
    write("train.py", "import torch.utils.data.dataloader\ntorch.autograd.backward()")
    job = ("--", "PYTHONPATH=old", sys.executable, "train.py")
    tried = envdoctor("check", "--rehearse", "--quick", "--gpus", "0", "--only", "job", *job)
    assert (tried.status, tried.json["checked"]["reach"]) == (0, "step"), tried
