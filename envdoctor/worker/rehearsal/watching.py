"""Installed in each process of a rehearsed job, to report and to stop it once it has trained."""

import faulthandler
import functools
import inspect
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from multiprocessing import context, process, reduction
from typing import Any, Callable, Dict, NoReturn, Sequence, Set, Tuple

from ..hooks import AfterImport, ImportWithoutCollector, wrap
from ..origins import innermost, is_own, own_frames
from . import job_errors, programs
from .first_step import FirstStep
from .loader_trial import examine
from .pickle_trial import unpicklable_parts

SETTINGS = json.loads(os.environ["ENVDOCTOR_REHEARSAL"])
MAX_LOADERS = 4
_loaders: Any = weakref.WeakKeyDictionary()  # each with the place where it was made
_examined: Dict[Tuple[int, ...], Dict[str, Any]] = {}
_stages: Set[str] = set()
_inside = threading.local()


def send(event: str, **fields: Any) -> None:
    with open(os.path.join(SETTINGS["scratch"], "answers"), "ab", buffering=0) as out:
        out.write(json.dumps(dict(fields, event=event)).encode() + b"\n")


_caught = job_errors.CaughtErrors(send)


def progress(stage: str) -> None:
    if stage not in _stages:
        _stages.add(stage)
        send("progress", stage=stage)


def stop(trained: bool = False) -> NoReturn:
    """Tell the parent, and wait to be killed. An exception would run the job's handlers."""
    send("stop", trained=trained)
    time.sleep(SETTINGS["timeout"])
    os._exit(0)


def report(error: BaseException) -> NoReturn:
    send(
        "error",
        importing=_importing(),
        method=getattr(_inside, "method", None),
        place_of_start=getattr(_inside, "place", None),
        **job_errors.error_fields(error),
    )
    stop()


def _importing() -> bool:
    """Return whether this is a spawned process that is still importing the script."""
    return bool(getattr(process.current_process(), "_inheriting", False))


def _require_guard(what: str) -> None:
    if _importing():
        send("unguarded", what=what, frames=own_frames())
        stop()


def _named_arguments(started: Any) -> Dict[str, Any]:
    target: Any = getattr(started, "_target", None)
    try:
        return dict(
            inspect.signature(target).bind(*started._args, **started._kwargs).arguments,
            target=target,
        )
    except (AttributeError, TypeError, ValueError):
        return {"process": started}


def _watch_processes() -> None:
    @wrap(process.BaseProcess, "start")
    def start(real: Any, child: Any) -> None:
        _require_guard("Process")
        if not getattr(_inside, "loader", False) and not hasattr(child, "envdoctor_trial"):
            method = child._start_method or multiprocessing.get_start_method()
            child.envdoctor_origin = method, innermost()
            send("started", method=method, place=innermost())
        real(child)

    @wrap(process.BaseProcess, "_bootstrap")
    def bootstrap(real: Any, child: Any, *args: Any, **kwargs: Any) -> Any:
        _inside.loader = False
        if hasattr(child, "envdoctor_origin"):
            _inside.method, _inside.place = child.envdoctor_origin
            _keep_stacks()

            @wrap(child, "run")
            def run(real_run: Any) -> None:
                try:
                    real_run()
                except Exception as error:
                    report(error)
                except SystemExit as leaving:
                    if leaving.code:
                        _caught.remember(leaving.__context__, fatal=True)
                        _caught.flush()
                    raise

        return real(child, *args, **kwargs)

    def pickled(pickle: Callable[[], Any], sent: Dict[str, Any], pool: bool) -> Any:
        """Return the result of pickle(). If it fails, report the parts that are to blame."""
        try:
            return pickle()
        except Exception:
            found = unpicklable_parts(sent)
            if not found:
                raise
            send("process", unpicklable=found, pool=pool, place=innermost())
            stop()

    @wrap(reduction, "dump")
    def dump(real: Any, value: Any, *args: Any) -> Any:
        if isinstance(value, process.BaseProcess) and hasattr(value, "envdoctor_origin"):
            return pickled(lambda: real(value, *args), _named_arguments(value), pool=False)
        return real(value, *args)

    @wrap(reduction.ForkingPickler, "dumps")
    def dumps(real: Any, value: Any, *args: Any) -> Any:
        if context.get_spawning_popen():
            return real(value, *args)
        return pickled(lambda: real(value, *args), {"task": value}, pool=True)


def _keep_stacks() -> None:
    """Write this process's stack to a file when it crashes, or when the parent asks."""
    stack = os.open(
        os.path.join(SETTINGS["scratch"], "stacks", str(os.getpid())), os.O_WRONLY | os.O_CREAT
    )
    faulthandler.enable(stack)
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR2, stack)


def _examine(loader: Any, assumed: bool) -> bool:
    """Try a loader once, report the result, and return whether its workers should work."""
    key = tuple(id(part) for part in (loader.dataset, loader.collate_fn, loader.worker_init_fn))
    known = key in _examined
    if not known:
        _examined[key] = examine(loader, SETTINGS["forced"], SETTINGS["patience"])
    found = _examined[key]
    works = not found.keys() & {"unpicklable", "lost", "fork_fault"}
    if not known or not (works or assumed):  # a fault is certain once the job starts the loader
        send("loader", place=_loaders.get(loader) or innermost(), assumed=assumed, **found)
    return works


def _examine_the_rest() -> None:
    """Try the loaders that have not started yet, such as the one for validation."""
    for loader in [each for each in list(_loaders) if each.num_workers][:MAX_LOADERS]:
        _examine(loader, assumed=True)


def _finish(stage: str) -> NoReturn:
    progress(stage)
    _examine_the_rest()
    stop(trained=True)


def _watch_loaders(module: Any) -> None:
    if not hasattr(module, "_BaseDataLoaderIter"):  # before torch 1.2. Its workers are only started
        return

    @wrap(module.DataLoader, "__init__")
    def made(real: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        real(loader, *args, **kwargs)
        # accelerate and Lightning build a loader anew around the same dataset.
        same = (place for other, place in list(_loaders.items()) if other.dataset is loader.dataset)
        rebuilt = not is_own(sys._getframe(2).f_code.co_filename)
        _loaders[loader] = (next(same, None) if rebuilt else None) or innermost()
        if list(_loaders[loader] or ()) in SETTINGS["idle_loaders"]:  # on the judged platform
            vars(loader).update(num_workers=0, persistent_workers=False, prefetch_factor=None)

    @wrap(module._MultiProcessingDataLoaderIter, "__init__")
    def start_workers(real: Any, iterator: Any, loader: Any) -> None:
        _require_guard(f"DataLoader(num_workers={loader.num_workers})")
        if not _examine(loader, assumed=False):
            _examine_the_rest()
            stop()
        _inside.loader = True
        real(iterator, loader)
        _inside.loader = False

    @wrap(module._BaseDataLoaderIter, "__next__")
    def next_batch(real: Any, iterator: Any) -> Any:
        batch = real(iterator)
        stage = "batch-from-workers" if iterator._num_workers else "batch"
        if stage in _stages or _in_data_code() or _importing():
            return batch
        frames = traceback.walk_stack(sys._getframe())
        if not any(frame.f_code.co_name == "_run_sanity_check" for frame, _ in frames):
            progress(stage)
            if iterator._num_workers or not SETTINGS["expects_workers"]:
                _examine_the_rest()  # now, because the job may fail or end before it trains
        return batch


def _in_data_code() -> bool:
    """Return whether this is a DataLoader's worker, and not a process that the job started."""
    child = process.current_process()
    return bool(getattr(child, "_parent_pid", None)) and not hasattr(child, "envdoctor_origin")


def _train_alone(module: Any) -> None:
    """Make the process group a single rank on a private store, so no address is contacted."""

    @wrap(module, "init_process_group")
    def alone(real: Any, backend: Any = None, *args: Any, **kwargs: Any) -> None:
        if "nccl" in str(backend).lower():
            send("nccl", place=innermost())
        if not backend or (kwargs.get("world_size") or 1) > 1:
            send("alone")
        path = os.path.join(SETTINGS["scratch"], f"store-{os.getpid()}-{time.monotonic()}")
        if "store" in inspect.signature(real).parameters:
            store = sys.modules["torch.distributed"].FileStore(path, 1)
            real("gloo", store=store, rank=0, world_size=1)
        else:  # torch 1.0
            real("gloo", init_method=f"file://{path}", rank=0, world_size=1)


def _spawn_one(module: Any) -> None:
    # Before torch 1.5 there was only spawn(), with the same first arguments.
    @wrap(module, "start_processes" if hasattr(module, "start_processes") else "spawn")
    def first_rank(
        real: Any, fn: Any, args: Sequence[Any] = (), nprocs: int = 1, *more: Any, **options: Any
    ) -> Any:
        if nprocs > 1:
            send("alone")
        return real(fn, args, 1, *more, **options)

    def let_errors_through(fn: Any, index: int, args: Sequence[Any], errors: Any) -> None:
        fn(index, *args)

    module._wrap = functools.wraps(module._wrap)(let_errors_through)


_first_step = FirstStep(progress, _finish, lambda: not _in_data_code(), SETTINGS["patience"])
AFTER_IMPORT: Dict[str, Callable[[Any], None]] = {
    "torch.utils.data.dataloader": _watch_loaders,
    "torch.autograd": _first_step.watch_autograd,
    "torch.optim.optimizer": _first_step.watch_optimizers,
    "torch.distributed.distributed_c10d": _train_alone,
    "torch.multiprocessing.spawn": _spawn_one,
    **job_errors.AFTER_IMPORT,
    **programs.after_import(send),
}


def _report_if_fatal(real: Any, kind: type, error: BaseException, trace: Any) -> None:
    """Compiled code also prints errors through this hook, as NumPy's users do, and then goes on."""
    stack = traceback.walk_stack(sys._getframe())
    if not any(frame.f_code.co_name == "<module>" for frame, _ in stack):
        report(error)
    real(kind, error, trace)
    vars(sys).pop("last_value", None)


def install() -> None:
    contexts: Any = context._concrete_contexts  # type: ignore[attr-defined]
    if SETTINGS["forced"]:
        contexts["fork"] = contexts[SETTINGS["forced"]]
    context._default_context._default_context = contexts[SETTINGS["method"]]  # type: ignore[attr-defined]
    _watch_processes()
    _caught.install()
    AfterImport(AFTER_IMPORT).install()
    ImportWithoutCollector("torch").install()
    if os.environ.setdefault("ENVDOCTOR_REHEARSED", str(os.getpid())) == str(os.getpid()):
        send("began", pid=os.getpid())
        _keep_stacks()
        wrap(sys, "excepthook")(_report_if_fatal)
    elif "--multiprocessing-fork" in getattr(sys, "orig_argv", ()):  # it may not unpickle its work
        wrap(sys, "excepthook")(_report_if_fatal)
    else:
        _caught.in_program = True
