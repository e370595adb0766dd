"""Jobs that work, and look like jobs that do not. Reading must not call them errors.

Each kind has a faulty twin. Set REAL_JOBS=1 to run all of them too, which shows the labels right.
"""

import os
import subprocess
import sys
import textwrap

import pytest

from envdoctor.job.rehearsal import live_loader
from tests.support.helpers import write
from tests.support.reading import diagnose_job

TOP = """\
import contextlib, copyreg, functools, os, pickle, sys, threading, types
import multiprocessing as mp
from concurrent.futures import ProcessPoolExecutor
spawn, no = mp.get_context("spawn"), os.getpid() < 0
def work(*given):
    return given
def start(target=work, *given, context=spawn):
    process = context.Process(target=target, args=given)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(1)
class Data:
    def __init__(self, **attributes):
        self.__dict__.update(attributes)
"""


def main(body, above=""):
    inner = textwrap.indent(body, "    ")
    return f'{above}\ndef main():\n{inner}\nif __name__ == "__main__":\n    main()\n'


FORKED_POOL = "with mp.get_context('fork').Pool(1) as pool: pool.map_async(f, [1]).get(5)"
WORKING = {
    "a flag": "IS_MAIN = __name__ == '__main__'\nif IS_MAIN: start()",
    "a negated flag": "CHILD = __name__ != '__main__'\nif not CHILD and not no: start()",
    "a function": "def is_main(): return __name__.endswith('__main__')\nif is_main(): start()",
    "an argument": "def launch(name):\n    if name == '__main__': start()\nlaunch(__name__)",
    "an attribute": "c = Data(main=__name__ == '__main__')\nif c.main: start()",
    "and": "__name__ == '__main__' and start()",
    "a conditional expression": "start() if __name__ == '__main__' else None",
    "an early return": "def go():\n    if __name__ != '__main__': return\n    start()\ngo()",
    "the process name": "first = mp.current_process().name == 'MainProcess'\nif first: start()",
    "a variable": "if 'CHILD' not in os.environ:\n    os.environ['CHILD'] = '1'\n    start()",
    "a guard that lets workers in": "if __name__ in ('__main__', '__mp_main__'):\n"
    "    def f(): pass\n" + main("start(f)"),
    "an idle executor": main("pool.submit(work).result()", "pool = ProcessPoolExecutor(1, spawn)"),
    "a lazy generator": main("next(it)", "def steps():\n    yield start()\nit = steps()"),
    "a global function": main(f"global f\ndef f(x): pass\n{FORKED_POOL}"),
    "a guarded function": f"if __name__ == '__main__':\n    def f(x): pass\n    {FORKED_POOL}",
    "a global made on import": main(
        "start(f)", "def make():\n    global f\n    def f(): pass\nmake()"
    ),
    "a renamed function": main(
        f"def f(x): pass\nf.__name__ = f.__qualname__ = 'g'\nglobals()['g'] = f\n{FORKED_POOL}"
    ),
    "a wrapper under the old name": main(
        "start(work)",
        "def wrap(f):\n    @functools.wraps(f)\n    def inner(): f()\n    return inner\n"
        "work = wrap(work)",
    ),
    "copyreg for a class": main(
        "start(work, Data(f=lambda: 1))", "copyreg.pickle(Data, lambda data: (Data, ()))"
    ),
    "copyreg for locks": main(
        "start(work, threading.Lock())",
        "def new(): return threading.Lock()\n"
        "copyreg.pickle(type(threading.Lock()), lambda lock: (new, ()))",
    ),
    "copyreg for modules": main(
        "start(work, os)", "copyreg.pickle(types.ModuleType, lambda m: (__import__, (m.__name__,)))"
    ),
    "the dispatch table": main(
        "start(work, Data(f=lambda: 1))", "copyreg.dispatch_table[Data] = lambda data: (Data, ())"
    ),
    "the forking pickler": main(
        "start(work, Data(f=lambda: 1))",
        "from multiprocessing.reduction import ForkingPickler\n"
        "ForkingPickler.register(Data, lambda data: (Data, ()))",
    ),
    "all start methods": main(
        "how = 'fork' if 'fork' in mp.get_all_start_methods() else 'spawn'\n"
        "start(lambda: 1, context=mp.get_context(how))"
    ),
    "os.fork": main(
        "start(lambda: 1, context=mp.get_context('fork' if hasattr(os, 'fork') else 'spawn'))"
    ),
    "fork if there is one": main(
        "try: mp.set_start_method('fork')\nexcept ValueError: mp.set_start_method('spawn')\n"
        "start(lambda: 1, context=mp)"
    ),
    "the first setting": main(
        "mp.set_start_method('fork')\ntry: mp.set_start_method('spawn')\n"
        "except RuntimeError: pass\nstart(lambda: 1, context=mp)"
    ),
    "a context's own method": main("if spawn.get_start_method() == 'fork': start(lambda: 1)"),
    "no rounds": main("for epoch in range(0): start(lambda: 1)"),
    "a deleted attribute": main("d = Data(f=lambda: 1)\ndelattr(d, 'f')\nstart(work, d)"),
    "a class's function": main("start(C.f)", "class C:\n    f = staticmethod(work)"),
}
# These work too, but reading cannot be sure of it.
DOUBTFUL = {
    "a fallback": main("try: start(lambda: 1)\nexcept Exception: work()"),
    "a narrow fallback": main(
        "try: start(lambda: 1)\nexcept (pickle.PicklingError, AttributeError): work()"
    ),
    "an optional step": main("try: start(lambda: 1)\nexcept Exception: print('skipped')\nwork()"),
    "suppress": main("with contextlib.suppress(Exception): start(lambda: 1)\nwork()"),
    "an optional import": main(
        "try: import absent_package\nexcept ImportError: work()\nelse: start(lambda: 1)"
    ),
    "a flag of an import": main(
        "has = False\ntry:\n    import absent_package\n    has = True\nexcept ImportError: pass\n"
        "if has: start(lambda: 1)"
    ),
    "an unknown method": main(
        "start(lambda: 1, context=mp.get_context('spawn' if no else 'fork'))"
    ),
    "unknown and": main("no and start(lambda: 1)"),
    "continue": main("for part in 'ab':\n    if not no: continue\n    start(lambda: 1)"),
    "a nested return": main("if not no:\n    if not no: return\nstart(lambda: 1)"),
    "a counter and more": main("for i in range(9):\n    if i % 5 == 0 and no: start(lambda: 1)"),
    "a filter": main("start(work, [f for f in [lambda: 1] if no])"),
    "a filtered state": main(
        "start(work, Lean(f=lambda: 1))",
        "class Lean(Data):\n    def __getstate__(self):\n"
        "        return {k: v for k, v in self.__dict__.items() if not callable(v)}",
    ),
    "an exit after work": main("if not no:\n    work()\n    sys.exit()\nstart(lambda: 1)"),
    "an exit in a function": main("end()\nstart(lambda: 1)", "def end(): sys.exit(0)"),
}
FAULTY = {
    "an unrelated flag": "READY = True\nif READY: start()",
    "another __name__": "if [Data.__name__]: start()",
    "an unchanged variable": "if 'CHILD' not in os.environ: start()",
    "a used executor": "ProcessPoolExecutor(1, spawn).submit(work).result()",
    "a used generator": "def steps():\n    yield start()\nnext(steps())",
    "a global under spawn": main("global f\ndef f(): pass\nstart(f)"),
    "a global lambda": main(f"global f\nf = lambda x: x\n{FORKED_POOL}"),
    "a global after the fork": main(
        "global f\npool = mp.get_context('fork').Pool(1)\ndef f(x): pass\n"
        "pool.map_async(f, [1]).get(1)"
    ),
    "copyreg for another class": main(
        "start(work, Data(f=lambda: 1))", "class B: pass\ncopyreg.pickle(B, lambda b: (B, ()))"
    ),
    "copyreg for functions": main(
        "start(lambda: 1)", "copyreg.pickle(types.FunctionType, lambda f: (work, ()))"
    ),
    "another exception": main("try: start(lambda: 1)\nexcept KeyboardInterrupt: work()"),
    "a handler that raises": main(
        "try: start(lambda: 1)\nexcept Exception:\n    work()\n    raise"
    ),
    "a handler that fails": main(
        "try: start(lambda: 1)\nexcept Exception as error: sys.exit(f'failed: {error}')"
    ),
    "after a loop": main("for part in 'ab':\n    if no: break\nstart(lambda: 1)"),
    "an exit after a message": main(
        "if no:\n    print('no data')\n    sys.exit()\nstart(lambda: 1)"
    ),
    "a static lambda": main("start(C.f)", "class C:\n    f = staticmethod(lambda: 1)"),
    "a class's lambda": main("start(C.f)", "class C:\n    f = lambda: 1"),
    "a bound lambda": main("start(C().f)", "class C:\n    f = lambda self: 1"),
    "a class method's lambda": main("start(C.f)", "class C:\n    f = classmethod(lambda cls: 1)"),
}


def read(job, platform="linux", only=("workers", "distributed.nccl-missing"), arguments=()):
    write("train.py", TOP + job)
    report = diagnose_job("train.py", *arguments, platform=platform, only=only).report
    assert not report.unanswered
    return {finding.severity for finding in report.findings} - {"note"}


def fails(job):
    """Return whether the job fails when it is really run, or None if that is not asked for."""
    if not os.environ.get("REAL_JOBS"):
        return None
    return bool(subprocess.run([sys.executable, write("train.py", TOP + job)]).returncode)


@pytest.mark.parametrize("job", WORKING.values(), ids=WORKING)
def test_a_working_job_has_no_finding(job):
    assert read(job) == set() and not fails(job)


@pytest.mark.parametrize("job", DOUBTFUL.values(), ids=DOUBTFUL)
def test_a_job_that_may_work_has_a_warning(job):
    assert read(job) == {"warning"} and not fails(job)


@pytest.mark.parametrize("job", FAULTY.values(), ids=FAULTY)
def test_its_faulty_twin_has_an_error(job):
    assert read(job) == {"error"} and fails(job) is not False


def test_a_handler_that_only_prints_the_jobs_end_is_no_fallback():
    assert read(main("try: start(lambda: 1)\nexcept Exception as error: print(error)")) == {"error"}


LOADERS = """
import torch, torchvision, library, torch.distributed as dist
from torch.utils.data import ConcatDataset, DataLoader
def loader(data=(), collate=None):
    return DataLoader(data, num_workers=2, collate_fn=collate)
"""


@pytest.mark.parametrize(
    "body, expected",
    [
        ("if 'fork' in mp.get_all_start_methods(): list(loader(collate=lambda b: b))", ""),
        ("try: mp.get_context('fork')\nexcept ValueError: return\nlist(loader((), lambda: 1))", ""),
        ("list(loader(ConcatDataset(Data() for _ in 'ab')))", ""),
        ("list(loader(ConcatDataset(Data(f=lambda: 1) for _ in (1, 2))))", "error"),
        ("list(loader(torchvision.datasets.ImageFolder('.', is_valid_file=lambda p: p)))", ""),
        ("list(loader(collate=lambda b: b) if no else loader())", "warning"),
        ("library.fit(loader(collate=lambda b: b) if no else library.loader())", "warning"),
        ("list(loader(collate=lambda b: b) if no else loader(collate=lambda b: 1))", "error"),
        ("@library.sendable\ndef f(b): pass\nlist(loader(collate=f))", "warning"),
        ("@torch.no_grad()\ndef f(b): pass\nlist(loader(collate=f))", "error"),
        ("list(loader(Theirs(f=lambda: 1)))", "warning"),
        ("mp.reduction.dump = library.dump\nlist(loader(collate=lambda b: b))", "warning"),
        ("try: dist.init_process_group('nccl')\nexcept RuntimeError: work()", "warning"),
    ],
)
def test_loaders_on_windows(body, expected):
    job = main(body, f"{LOADERS}class Theirs(Data, library.Dataset): pass")
    assert read(job, "windows") == set(expected.split())


@pytest.mark.parametrize(
    "body, expected",
    [
        ("os.listdir(folder)", "error"),
        ("torchvision.datasets.MNIST(folder)", "error"),
        ("os.system('nvidia-smi')\nos.listdir(folder)", "error"),
        ("library.MnistDataModule(data_dir=folder)", "warning"),
        ("os.system('bash get_data.sh')\nos.listdir(folder)", "warning"),
        ("library.download_and_extract(library.URL)\nos.listdir(folder)", "warning"),
    ],
)
def test_a_path_that_the_job_may_create_is_a_warning(body, expected):
    parse = "import argparse\np = argparse.ArgumentParser()\np.add_argument('--data-dir')\n"
    job = f"{LOADERS}{parse}folder = p.parse_args().data_dir\n{body}"
    assert read(job, only=("job.path-missing",), arguments=["--data-dir=absent"]) == {expected}


def test_a_word_from_which_the_job_builds_a_name_is_not_a_path():
    parse = "import argparse\np = argparse.ArgumentParser()\np.add_argument('--train_dir')\n"
    job = f"{LOADERS}{parse}os.makedirs('Video_' + p.parse_args().train_dir)"
    assert not read(job, only=("job.path-missing",), arguments=["--train_dir=default"])


@pytest.mark.parametrize(
    "above, test, unguarded",
    [
        ("IS_MAIN = __name__ == '__main__'", "IS_MAIN", False),
        ("", "__name__ == '__main__'", False),
        ("if __name__ == '__main__': pass", "True", True),
    ],
)
def test_the_gate_of_a_live_loader_needs_certainty_too(above, test, unguarded):
    script = write("train.py", f"pass\n{above}\nif {test}:\n    gate(loader)")
    assert live_loader._unguarded(str(script), 4) == unguarded
