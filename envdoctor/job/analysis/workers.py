"""Finds where the job starts worker processes, and what it sends them."""

import re
from dataclasses import replace
from typing import AbstractSet, Any, Callable, Dict, List, Optional, Sequence, Set, TypeVar

from envdoctor.job.analysis import start_methods
from envdoctor.job.analysis.interfaces import Reader
from envdoctor.job.analysis.picklers import REGISTERS
from envdoctor.job.analysis.pickling import (
    HANDLES,
    Part,
    reachable_globals,
    read_by_local_code,
    unpicklable_in,
    walk,
)
from envdoctor.job.analysis.recovery import PICKLING_ERRORS, START_ERRORS
from envdoctor.job.analysis.run_time import Loss
from envdoctor.job.analysis.start_methods import CONTEXT, SETTING, worker_start
from envdoctor.job.analysis.trainer_settings import ranks_of
from envdoctor.job.analysis.trainers import lightning_loaders
from envdoctor.job.analysis.values import (
    NONE,
    UNKNOWN,
    Call,
    Collection,
    Const,
    Function,
    Object,
    Store,
    Value,
    next_serial,
    options,
    sequence,
    truth,
)
from envdoctor.model.job import (
    ANY_START_METHOD,
    DataLoaderCall,
    LostState,
    Ranks,
    Unguarded,
    WorkerStart,
)

T = TypeVar("T")
LOADER = "torch.utils.data.DataLoader"
PROCESS, POOL = "multiprocessing.Process", "multiprocessing.Pool"
WRAPPER = "loader wrapper"
LOADER_FIELDS = {"dataset": 0, "collate_fn": 6, "worker_init_fn": 10, "multiprocessing_context": 11}
POOL_TASKS = re.compile(r"(star|i)?map(_async|_unordered)?|apply(_async)?|submit")
RUNS_LOADERS = {"fit", "train", "run", "test", "validate", "predict", "evaluate", "fit_one_cycle"}
RUNS_MAIN = {"fire.Fire", "absl.app.run", "typer.run"}
# Library classes that are known to keep their arguments, which are then pickled with them.
HOLDERS = re.compile(
    r"(torch\.utils\.data|torchvision\.(transforms|datasets)|torchaudio\.datasets|albumentations|"
    r"monai\.(transforms|data))(\.\w+)*\.[A-Z]\w*|functools\.partial|collections\.defaultdict|"
    r"torch\.nn\.(Sequential|ModuleList|ModuleDict)"
)
# These go through a generator or a view of a dict that they are given, and keep only its items.
COPIES_ITEMS = ("ConcatDataset", "ModuleList", "ModuleDict", "defaultdict")
NOT_KEPT = ("is_valid_file",)  # ImageFolder calls it only while it lists the files
NEVER_PICKLES = re.compile("|".join(HANDLES))


def _is_loader(value: Value) -> bool:
    return isinstance(value, Object) and value.kind in (LOADER, WRAPPER)


class Workers:
    """Implements interfaces.Workers."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.state = reader, reader.state
        self.spawned: Optional[Ranks] = None
        self._started: Set[Object] = set()
        self._in_branches: Set[Value] = set()  # the loaders that the job may not have created
        self._idle: Set[Object] = set()  # executors, which start their workers at the first task
        self._postponed: Dict[Value, List[Unguarded]] = {}  # by the generator that would run them

    def function(self, name: str, call: Call) -> Value:
        state = self.state
        if name.endswith(".__init__") and call.args and isinstance(call.args[0], Object):
            self._initialise(
                call.args[0], name.rpartition(".")[0], replace(call, args=call.args[1:])
            )
            return NONE
        if (
            name in (LOADER, PROCESS)
            or HOLDERS.fullmatch(name)
            or (name != POOL and NEVER_PICKLES.fullmatch(name))
        ):
            return self._initialise(Object(made_at=state.here), name, call)
        if name == "torch.utils.data.random_split":
            lengths, dataset = call.get(1, "lengths"), call.get(0, "dataset")
            parts = len(lengths.items) if isinstance(lengths, Collection) else 2
            return sequence(Object("Subset", {"dataset": dataset}) for _ in range(parts))
        about_method = start_methods.function(state, name, call)
        if about_method:
            return about_method
        if REGISTERS.fullmatch(name) and call.args:
            written = call.node.args[0] if call.node and call.node.args else None
            state.picklers.register(call.args[0], written, state.here)
            return NONE
        if name in ("torch.multiprocessing.spawn", "torch.multiprocessing.start_processes"):
            self.spawned = ranks_of(state, call.get(2, "nprocs"), "mp.spawn")
            method = call.get(5, "start_method", Const("spawn"))
            self._run_target("mp.spawn", call.get(0, "fn"), call.get(1, "args"), method, [Const(0)])
            self.spawned = None
            return UNKNOWN
        if name in (POOL, "concurrent.futures.ProcessPoolExecutor"):
            keys = enumerate(("initializer", "initargs"), 1 if name == POOL else 2)
            sent = {key: call.get(position, key) for position, key in keys}
            context = call.get(None if name == POOL else 1, "mp_context")
            how = worker_start(state, "Pool", state.here, context)
            pool = Object(POOL, made_at=state.here, native=(how, sent))
            if name == POOL:
                self._start_workers(how, sent)
            else:
                self._idle.add(pool)
            return pool
        if name in RUNS_MAIN and isinstance(call.get(0, ""), Function):
            return self.reader.call(call.args[0], Call(open=bool(self.reader.library.argv)))
        return self.hand_to_library(name.split(".")[-1], call)

    def method(self, receiver: Value, name: str, call: Call) -> Value:
        kind = receiver.kind if isinstance(receiver, Object) else ""
        if name == "prepare" and call.args and not kind:  # accelerate returns what it was given
            return call.args[0] if len(call.args) == 1 else sequence(call.args)
        if not isinstance(receiver, Object):
            return self.hand_to_library(name, call)
        if kind == CONTEXT:
            with_context = replace(call, kwargs={**call.kwargs, "mp_context": receiver})
            return self.function(f"multiprocessing.{name}", with_context)
        if name in ("begin", "cursor") and NEVER_PICKLES.fullmatch(kind):
            return Object(kind, made_at=self.state.here)
        if kind == PROCESS and name == "start":
            target, arguments = receiver.attrs["target"], receiver.attrs["args"]
            if receiver.cls and self.reader.objects.defined(receiver.cls, "run"):
                target = self.reader.objects.attribute(receiver, "run")
            self._run_target("Process", target, arguments, receiver.attrs["mp_context"], [])
        elif kind == POOL and POOL_TASKS.fullmatch(name):
            self._run_task(receiver, name, call.get(0, "func"))
        elif name == "__iter__" or (kind == WRAPPER and name in RUNS_LOADERS):
            self.start(receiver)
        return self.hand_to_library(name, call)

    def _initialise(self, made: Object, name: str, call: Call) -> Object:
        """Give a library object the attributes that its constructor would set."""
        attrs: Store = {}
        if name == LOADER:
            attrs = {key: call.get(position, key) for key, position in LOADER_FIELDS.items()}
            attrs["num_workers"] = call.get(5, "num_workers", Const(0))
            if self.state.assumptions:
                self._in_branches.add(made)
            has_workers = truth(attrs["num_workers"]) is not False
            self.state.observed.loaders.append((made.made_at or self.state.here, has_workers))
            self.state.observed.feeds.append(self._loader_call(call, attrs["num_workers"]))
        elif name == PROCESS:
            attrs = {"target": call.get(1, "target"), "args": call.get(3, "args")}
            attrs["mp_context"] = call.kwargs.get("mp_context", NONE)
        elif HOLDERS.fullmatch(name):
            attrs = {**{f"args[{i}]": value for i, value in enumerate(call.args)}, **call.kwargs}
            attrs = {
                key: self._kept(name, value) for key, value in attrs.items() if key not in NOT_KEPT
            }
        elif not NEVER_PICKLES.fullmatch(name):
            return made
        self.state.landmarks += 1
        made.kind, made.native = name, call
        made.attrs.update(attrs)
        return made

    def _kept(self, holder: str, value: Value) -> Value:
        """Return what a library's class stores of an argument."""
        if not holder.endswith(COPIES_ITEMS):
            return value
        lazy = (o for o in options(value) if getattr(o, "kind", "") in ("generator", "dict view"))
        return self.reader.objects.elements(value) if any(lazy) else value

    def _loader_call(self, call: Call, workers: Value) -> DataLoaderCall:
        number = workers.value if isinstance(workers, Const) else None
        pins = bool(truth(call.get(7, "pin_memory")))
        place = self.state.argument_span(call, 7, "pin_memory")
        return DataLoaderCall(
            self.state.here, number if isinstance(number, int) else None, pins, place
        )

    def hand_to_library(self, name: str, call: Call) -> Value:
        given = (*call.args, *call.kwargs.values())
        objects = [each for value in given for each in options(value) if isinstance(each, Object)]
        if not objects:
            return UNKNOWN
        loaders = [value for value in given if any(map(_is_loader, options(value)))]
        if name == "fit" and not loaders:
            loaders = [each for value in objects for each in lightning_loaders(self.reader, value)]
        if not loaders:
            return UNKNOWN
        wrapper = Object(WRAPPER, {"loaders": sequence(loaders)})
        if name in RUNS_LOADERS:
            self.start(wrapper)
        self.state.observed.loaders_in_libraries.append(wrapper)
        return wrapper

    def start(self, loader: Value, assumed: bool = False) -> None:
        for found in self._postponed.pop(loader, ()):
            self._unguarded(found.handover)
        if not isinstance(loader, Object) or not _is_loader(loader):
            return
        if loader.kind == WRAPPER:
            for inner in self.reader.objects.elements(loader.attrs["loaders"]).values:
                self.start_any(options(inner), lambda option: self.start(option, assumed))
            return
        workers = loader.attrs.get("num_workers", UNKNOWN)
        self.state.observed.used_settings.update(options(workers))
        if truth(workers) is False or (assumed and loader in self._started):
            return
        self._started.add(loader)
        handover = worker_start(
            self.state,
            f"DataLoader(num_workers={workers.value if isinstance(workers, Const) else '...'})",
            loader.made_at or self.state.here,
            loader.attrs.get("multiprocessing_context", NONE),
        )
        if not truth(workers):
            handover = handover.replace(condition="num_workers is above 0")
        sent = {
            key: loader.attrs.get(key, NONE) for key in ("dataset", "collate_fn", "worker_init_fn")
        }
        if assumed:
            self._send(
                handover.replace(condition=handover.condition or "this loader is used"), sent
            )
        else:
            self._start_workers(handover, sent, lambda: self._load_a_batch(sent))

    def start_any(self, choices: Sequence[Value], start: Callable[[Value], T]) -> List[T]:
        state = self.state
        real = [choice for choice in choices if truth(choice) is not False]
        if len(real) < 2 or self._in_branches.isdisjoint(real) or not state.certain:
            return [start(choice) for choice in choices]
        all_fail = all(self._fails(lambda one=one: start(one)) for one in real)  # type: ignore[misc]
        assumed = len(state.assumptions)
        if not all_fail:
            made = (getattr(one, "made_at", None) for one in real if one in self._in_branches)
            state.assumptions.append(next(made) or state.here)
        results = [start(choice) for choice in choices]
        del state.assumptions[assumed:]
        return results

    def _fails(self, start: Callable[[], object]) -> bool:
        """Return whether this start of workers is sure to fail. Its faults are not recorded."""
        seen = self.state.observed
        saved = seen.unpicklable, seen.unguarded, seen.lost
        seen.unpicklable, seen.unguarded, seen.lost = {}, [], {}
        try:
            with self.state.in_child():
                start()
            faults: List[Any] = [*seen.unpicklable.values(), *seen.unguarded, *seen.lost.values()]
        finally:
            seen.unpicklable, seen.unguarded, seen.lost = saved
        return any(not fault.handover.condition for fault in faults)

    def postpone_starts(self, generator: Value, since: int) -> None:
        unguarded = self.state.observed.unguarded
        if unguarded[since:]:
            self._postponed[generator] = unguarded[since:]
            del unguarded[since:]

    def finish(self) -> None:
        observed = self.state.observed
        for loader in list(observed.loaders_in_libraries):
            self.start(loader, assumed=True)
        for found in (each for starts in self._postponed.values() for each in starts):
            maybe = found.handover.condition or "the generator is used outside a main guard"
            observed.unguarded.append(
                found.replace(handover=found.handover.replace(condition=maybe))
            )

    def start_for_library(self, handover: WorkerStart, sent: Dict[str, Value]) -> None:
        context = Const(handover.start_method) if handover.start_method else NONE
        start = worker_start(self.state, handover.what, handover.location, context)
        self._start_workers(start.replace(condition=handover.condition or start.condition), sent)

    def _load_a_batch(self, sent: Dict[str, Value]) -> None:
        """Follow the code that a DataLoader's worker runs for one batch."""
        reader = self.reader
        reader.call(sent["worker_init_fn"], Call([Const(0)]))
        # A library's wrapper, such as Subset or Compose, calls on the job's objects inside it.
        pending = [(option, True) for option in options(sent["dataset"])]
        for _ in range(64):
            value, is_dataset = pending.pop() if pending else (NONE, False)
            if isinstance(value, Collection):
                pending += [(item, False) for item in value.values]
            elif isinstance(value, Object) and value.kind != "functools.partial":
                fetched = reader.objects.special(value, "__getitem__", UNKNOWN)
                fetched = fetched or reader.objects.special(value, "__iter__")
                if not fetched and not reader.objects.special(value, "__call__", UNKNOWN):
                    pending += [(item, False) for item in value.attrs.values()]
            elif not is_dataset:
                reader.call(value, Call([UNKNOWN]))
        reader.call(sent["collate_fn"], Call([UNKNOWN]))

    def _run_target(
        self, what: str, target: Value, arguments: Value, context: Value, rank: List[Value]
    ) -> None:
        """Follow a process that calls target(*rank, *arguments)."""
        handover = worker_start(self.state, what, self.state.here, context)
        method = handover.start_method

        def run() -> None:
            # A child starts its own children as it was started.
            self.state.write(self.state.process, SETTING, Const(method))
            given = sequence([]) if arguments is NONE else self.reader.objects.elements(arguments)
            self.reader.call(target, Call([*rank, *given.values], open=given.open))

        self._start_workers(handover, {"target": target, "args": arguments}, run)
        if method == "fork":
            with self.state.in_child():
                run()

    def _run_task(self, pool: Object, name: str, task: Value) -> None:
        """Follow a task that is given to a pool."""
        state, (how, start) = self.state, pool.native
        state.asked_platform = True
        if pool in self._idle:
            self._idle.remove(pool)
            pool.born = next_serial()
            self._start_workers(how, start)
        handover = WorkerStart(f"Pool.{name}", state.here, ANY_START_METHOD, self._condition())

        def run() -> None:
            given = self.reader.objects.elements(start["initargs"])
            self.reader.call(start["initializer"], Call(given.values, open=True))
            self.reader.call(task, Call(open=True))

        state.forked_at = pool.born  # a task is pickled under fork too
        self._send(handover, {"func": task})
        state.forked_at = -1
        maybe = handover.condition or how.condition
        spawned = handover.replace(start_method=how.start_method, condition=maybe)
        self._send(spawned, {**start, "func": task}, run)

    def _condition(self) -> Optional[str]:
        """Return the condition under which the current statement runs, if it may not run."""
        if self.state.assumptions:
            return f"the branch at {self.state.assumptions[-1]} is taken"
        ended = self.state.may_have_ended
        return f"the job does not exit at {ended}" if ended else None

    def _unless_survived(self, handover: WorkerStart, errors: AbstractSet[str]) -> WorkerStart:
        """Add the condition that the job has no fallback, if it catches one of these errors."""
        at = None if handover.condition else self.state.fallback_for(errors)
        maybe = f"the job cannot do without the block at {at}"
        return handover.replace(condition=maybe) if at else handover

    def _unguarded(self, handover: WorkerStart) -> None:
        """Record the start, if a worker that imports the script would come to it again."""
        state = self.state
        if handover.start_method == "fork" or state.guarded:
            return
        if not self.reader.statements.skipped_by_children():
            start = handover.replace(condition=handover.condition or self._condition())
            start = self._unless_survived(start, START_ERRORS)
            state.observed.unguarded.append(Unguarded(state.top_level, state.outermost_line, start))

    def _start_workers(
        self,
        handover: WorkerStart,
        sent: Dict[str, Value],
        work: Optional[Callable[[], None]] = None,
    ) -> None:
        """Record workers that start outside the main guard, then send them their objects."""
        handover = handover.replace(condition=handover.condition or self._condition())
        self._unguarded(handover)
        self._send(handover, sent, work)

    def _send(
        self,
        handover: WorkerStart,
        sent: Dict[str, Value],
        work: Optional[Callable[[], None]] = None,
    ) -> None:
        """Pickle what is sent, then follow the worker's code to see what it reads."""
        self.state.landmarks += 1
        if handover.start_method == "fork":
            return
        state, observed = self.state, self.state.observed
        seen: Set[Value] = set()
        with state.in_child():  # __getstate__ may run
            parts = [
                part for name, root in sent.items() for part in walk(self.reader, name, root, seen)
            ]
            start = self._unless_survived(handover, PICKLING_ERRORS)
            for found in unpicklable_in(self.reader, parts, start):
                known = observed.unpicklable.get(found.span)
                if not known or known.handover.condition:
                    observed.unpicklable[found.span] = found
        observed.worker_globals |= reachable_globals(parts)
        if work:
            self._find_lost_state(handover, parts, work)

    def _find_lost_state(
        self, handover: WorkerStart, parts: List[Part], work: Callable[[], None]
    ) -> None:
        """Follow the worker's code, and record what it reads that only the parent has set."""
        state, available = self.state, set(self.reader.library.inherited)
        for part in parts:
            available.update(id(getattr(part.value, n, None)) for n in ("items", "flags", "attrs"))
        with state.in_child(), state.run_time.in_worker(available) as worker:
            state.guarded = True
            work()
        captured = read_by_local_code(self.reader, parts) if worker.losses else set()
        for loss in worker.losses.values():
            start = handover
            if not start.condition and not loss.certain:
                start = start.replace(condition=f"line {loss.set_at.line} changes it")
            evidence = f"a worker reads it at {loss.read_at}, and finds {_found_by_worker(loss)}"
            lost = LostState(loss.name, loss.set_at, start, evidence, loss.name in captured)
            state.observed.lost.setdefault(loss.set_at, lost)


def _found_by_worker(loss: Loss) -> str:
    if isinstance(loss.on_import, Const):
        return repr(loss.on_import.value)
    return "the value from the import" if loss.on_import else "it undefined"
