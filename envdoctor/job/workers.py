"""Where the job starts worker processes, and what it sends them."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Dict, List, Optional, Set

from envdoctor.job.pickling import unpicklable_in
from envdoctor.job.values import (
    NONE,
    UNKNOWN,
    Call,
    Collection,
    Const,
    External,
    Function,
    Object,
    Store,
    Value,
    options,
    sequence,
    truth,
)
from envdoctor.model.job import Handover, Unguarded

if TYPE_CHECKING:
    from envdoctor.job.reader import Reader

LOADER, PROCESS, POOL = (
    "torch.utils.data.DataLoader",
    "multiprocessing.Process",
    "multiprocessing.Pool",
)
CONTEXT, WRAPPER = "multiprocessing context", "loader wrapper"
LOADER_FIELDS = {"dataset": 0, "collate_fn": 6, "worker_init_fn": 10, "multiprocessing_context": 11}
POOL_TASKS = {
    "map",
    "imap",
    "imap_unordered",
    "starmap",
    "apply",
    "apply_async",
    "map_async",
    "submit",
}
RUNS_LOADERS = {"fit", "train", "run", "test", "validate", "predict", "evaluate", "fit_one_cycle"}
RUNS_MAIN = {"fire.Fire", "absl.app.run", "typer.run"}
# Library objects that keep what they are given. Of any other, reading cannot tell.
HOLDERS = re.compile(
    r"(torch\.utils\.data|torchvision\.(transforms|datasets)|torchaudio\.datasets|albumentations|"
    r"monai\.(transforms|data))(\.\w+)*\.[A-Z]\w*|functools\.partial|collections\.defaultdict"
)
NEVER_PICKLES = re.compile(r"threading\.\w+|sqlite3\.connect|socket\.socket|h5py\.File|lmdb\.open")


class Workers:
    def __init__(self, reader: "Reader") -> None:
        self.reader, self.state = reader, reader.state
        self._started: Set[Object] = set()

    def function(self, name: str, call: Call) -> Value:
        state = self.state
        if name.endswith(".__init__") and call.args and isinstance(call.args[0], Object):
            self._initialise(call.args[0], name[:-9], replace(call, args=call.args[1:]))
            return NONE
        if name in (LOADER, PROCESS) or HOLDERS.fullmatch(name) or NEVER_PICKLES.fullmatch(name):
            return self._initialise(Object(made_at=state.here), name, call)
        if name == "torch.utils.data.random_split":
            lengths = call.get(1, "lengths")
            parts = len(lengths.items) if isinstance(lengths, Collection) else 2
            return sequence(
                Object("Subset", {"dataset": call.get(0, "dataset")}) for _ in range(parts)
            )
        if name == "multiprocessing.set_start_method":
            state.write(state.process, "start method", call.get(0, "method"))
            return NONE
        if name == "multiprocessing.get_start_method":
            unset = "start method" not in state.process and truth(call.get(0, "allow_none"))
            return NONE if unset else Const(self._start_method(NONE))
        if name == "multiprocessing.get_context":
            return Object(CONTEXT, {"method": call.get(0, "method")})
        if name in ("torch.multiprocessing.spawn", "torch.multiprocessing.start_processes"):
            method = call.get(5, "start_method", Const("spawn"))
            self._run_in_child(
                "mp.spawn", call.get(0, "fn"), call.get(1, "args"), method, [Const(0)]
            )
            return UNKNOWN
        if name in (POOL, "concurrent.futures.ProcessPoolExecutor"):
            context = call.kwargs.get("mp_context", NONE)
            sent = {key: call.kwargs.get(key, NONE) for key in ("initializer", "initargs")}
            self._hand_over(Handover("Pool", state.here, self._start_method(context)), sent)
            return Object(POOL)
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
        if kind == PROCESS and name == "start":
            target, arguments = receiver.attrs["target"], receiver.attrs["args"]
            self._run_in_child("Process", target, arguments, receiver.attrs["mp_context"], [])
        elif kind == POOL and name in POOL_TASKS:  # tasks are pickled under fork too
            self._send(
                Handover(f"Pool.{name}", self.state.here, "any"), {"func": call.get(0, "func")}
            )
        elif name == "__iter__" or (kind == WRAPPER and name in RUNS_LOADERS):
            self.start(receiver)
        return self.hand_to_library(name, call)

    def _initialise(self, made: Object, name: str, call: Call) -> Object:
        attrs: Store = {}
        if name == LOADER:
            attrs = {key: call.get(position, key) for key, position in LOADER_FIELDS.items()}
            attrs["num_workers"] = call.get(5, "num_workers", Const(0))
        elif name == PROCESS:
            attrs = {"target": call.get(1, "target"), "args": call.get(3, "args")}
            attrs["mp_context"] = call.kwargs.get("mp_context", NONE)
        elif HOLDERS.fullmatch(name):
            attrs = {**{f"args[{i}]": value for i, value in enumerate(call.args)}, **call.kwargs}
        elif not NEVER_PICKLES.fullmatch(name):
            return made
        made.kind, made.native = name, call
        for key, value in attrs.items():
            self.state.write(made.attrs, key, value)
        return made

    def hand_to_library(self, name: str, call: Call) -> Value:
        """Code that is not read may start a loader that it is given, now or later."""
        given = [
            option for value in (*call.args, *call.kwargs.values()) for option in options(value)
        ]
        objects = [value for value in given if isinstance(value, Object)]
        loaders: List[Value] = [value for value in objects if value.kind in (LOADER, WRAPPER)]
        if name == "fit" and not loaders:
            loaders = [loader for value in objects for loader in self._lightning_loaders(value)]
        if not loaders:
            return UNKNOWN
        wrapper = Object(WRAPPER, {"loaders": sequence(loaders)})
        if name in RUNS_LOADERS:
            self.start(wrapper)
        self.state.noticed.lost_loaders.append(wrapper)
        return wrapper

    def _lightning_loaders(self, module: Object) -> List[Value]:
        objects = self.reader.objects
        if not module.cls or not objects.defined(module.cls, "train_dataloader"):
            return []
        self.reader.call(objects.attribute(module, "setup"), Call([Const("fit")]))
        hooks = ("train_dataloader", "val_dataloader")
        return [self.reader.call(objects.attribute(module, hook), Call()) for hook in hooks]

    def start(self, loader: Value, assumed: bool = False) -> None:
        """Start a loader's workers. It is assumed when only a library can have started it."""
        if not isinstance(loader, Object) or loader.kind not in (LOADER, WRAPPER):
            return
        if loader.kind == WRAPPER:
            for inner in self.reader.objects.elements(loader.attrs["loaders"]).values:
                for option in options(inner):
                    self.start(option, assumed)
            return
        workers = loader.attrs.get("num_workers", UNKNOWN)
        if truth(workers) is False or (assumed and loader in self._started):
            return
        self._started.add(loader)
        shown = workers.value if isinstance(workers, Const) else "..."
        method = self._start_method(loader.attrs.get("multiprocessing_context", NONE))
        handover = Handover(
            f"DataLoader(num_workers={shown})", loader.made_at or self.state.here, method
        )
        if truth(workers) is None:
            handover = replace(handover, condition="num_workers is above 0")
        sent = {
            key: loader.attrs.get(key, NONE) for key in ("dataset", "collate_fn", "worker_init_fn")
        }
        if assumed:
            self._send(
                replace(handover, condition=handover.condition or "this loader is used"), sent
            )
        else:
            self._hand_over(handover, sent)

    def _start_method(self, context: Value) -> str:
        if isinstance(context, Object) and context.kind == CONTEXT:
            context = context.attrs["method"]
        chosen = (*options(context), *options(self.state.process.get("start method", NONE)))
        named = (str(value.value) for value in chosen if isinstance(value, Const) and value.value)
        world = self.state.world
        return "spawn" if world.platform == "windows" else next(named, world.start_method)

    def _run_in_child(
        self, what: str, target: Value, arguments: Value, context: Value, rank: List[Value]
    ) -> None:
        handover = Handover(what, self.state.here, self._start_method(context))
        self._hand_over(handover, {"target": target, "args": arguments})
        given = sequence([]) if arguments is NONE else self.reader.objects.elements(arguments)
        if not isinstance(target, External):
            self.reader.call(target, Call([*rank, *given.values], open=given.open))

    def _doubt(self) -> Optional[str]:
        return f"the branch at {self.state.doubts[-1]} is taken" if self.state.doubts else None

    def _hand_over(self, handover: Handover, sent: Dict[str, Value]) -> None:
        state = self.state
        handover = replace(handover, condition=handover.condition or self._doubt())
        self._send(handover, sent)
        if handover.start_method != "fork" and not state.guarded:
            state.noticed.unguarded.append(
                Unguarded(state.top_level, state.outermost_line, handover)
            )

    def _send(self, handover: Handover, sent: Dict[str, Value]) -> None:
        known = self.state.noticed.unpicklable
        for found in (
            unpicklable_in(self.reader, sent, handover) if handover.start_method != "fork" else ()
        ):
            if found.span not in known or known[found.span].handover.condition:
                known[found.span] = found
