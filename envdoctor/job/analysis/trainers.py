"""Follows the trainers that knowledge/frameworks.py declares, which start the job's loaders."""

import re
from typing import Dict, Iterator, List, Optional

from envdoctor.job.analysis.interfaces import Reader
from envdoctor.job.analysis.modelled import Model, attribute_or, is_none, model_of, text_of
from envdoctor.job.analysis.trainer_settings import (
    as_written,
    check_settings,
    framework_of_settings,
    given_settings,
    is_a,
    note_devices,
    note_requests,
    with_config,
)
from envdoctor.job.analysis.values import (
    NONE,
    UNKNOWN,
    Call,
    Collection,
    Const,
    External,
    Object,
    Store,
    Value,
    options,
    truth,
)
from envdoctor.knowledge.frameworks import FRAMEWORKS, Framework
from envdoctor.model.job import (
    DataLoaderCall,
    UnseenLoader,
    WorkerStart,
)

LOADER = "torch.utils.data.DataLoader"
KEPT = ("args", "data_collator", "train_dataset", "eval_dataset")  # as attributes of a Trainer
# A subclass with one of these methods may make its loaders in any way.
LOADER_INTERNALS = ("_get_dataloader", "_inner_training_loop")


def _flattened(value: Value, depth: int = 0) -> Iterator[Value]:
    """Yield each value in nested lists and dicts."""
    for option in options(value):
        if isinstance(option, Collection) and depth < 4:
            yield from (each for item in option.values[:16] for each in _flattened(item, depth + 1))
        else:
            yield option


def lightning_loaders(reader: Reader, module: Value, stage: str = "fit") -> List[Value]:
    """Return the loaders that Lightning would ask a module or a data module for."""
    objects = reader.objects
    parts = {"fit": ("train", "val"), "validate": ("val",)}.get(stage, (stage,))
    if not (isinstance(module, Object) and module.cls):
        return []
    if not objects.defined(module.cls, f"{parts[0]}_dataloader"):
        return []
    objects.special(module, "prepare_data")
    objects.special(module, "setup", Const(stage))
    made = (objects.special(module, f"{part}_dataloader") for part in parts)
    return [loader for each in made if each for loader in _flattened(each)]


def _stored(framework: Framework, settings: Value) -> Store:
    """Return the declared settings that an object such as TrainingArguments holds."""
    return {
        name: attribute_or(settings, name, Const(default))
        for name, default in framework.defaults.items()
    }


def _unseen(reader: Reader, what: str) -> None:
    reader.state.observed.start.unseen_loaders.append(UnseenLoader(what, reader.state.here))


def start_pool(reader: Reader, what: str, count: Value, condition: Optional[str] = None) -> None:
    """Start the pool in which `datasets` prepares data. It can send any function, with dill."""
    if reader.state.scenario.platform != "windows" or truth(count) is False:  # it forks on macOS
        return
    number = count.value if isinstance(count, Const) else None
    if number is None:
        if not any(isinstance(each, Const) and each.value for each in options(count)):
            return  # the number is nearly always None
        condition = f"{what} is set"
    elif number == 1:
        condition = "this version of datasets starts a pool for one process"
    handover = WorkerStart(f"{what}={number or '...'}", reader.state.here, "spawn", condition)
    reader.workers.start_for_library(handover, {})


class BuildingTrainer(Model):
    """A trainer that makes DataLoaders from the job's data sets, as Hugging Face's do."""

    def __init__(self, reader: Reader, framework: Framework, made: Object, call: Call) -> None:
        self._framework = framework
        order = framework.parameters
        call = Call(call.args, call.kwargs, call.open or len(call.args) > len(order))
        for name in KEPT:
            made.attrs[name] = call.get(order.index(name) if name in order else None, name)
        if framework.pool:
            count = self._settings(made)[framework.pool]
            start_pool(reader, framework.pool, count, "the trainer has to prepare the data set")
        if is_none(made.attrs["args"]):
            note_requests(reader, framework, self._settings(made))

    def _settings(self, trainer: Object) -> Store:
        settings = trainer.attrs.get("args", UNKNOWN)
        if is_none(settings):
            return given_settings(self._framework, Call())
        made_by = settings.cls or External(settings.kind) if isinstance(settings, Object) else None
        is_declared = made_by and framework_of_settings(made_by)
        return _stored(self._framework, settings if is_declared else UNKNOWN)

    def _loader(self, reader: Reader, trainer: Object, part: str, dataset: Value) -> Value:
        settings, name = self._settings(trainer), self._framework.name
        workers, context = (
            settings[self._framework.workers],
            settings["dataloader_multiprocessing_context"],
        )
        if is_none(dataset):
            dataset = trainer.attrs.get(f"{part}_dataset", UNKNOWN)
        if truth(workers) is not False:
            own = trainer.cls and any(
                reader.objects.defined(trainer.cls, method) for method in LOADER_INTERNALS
            )
            if own or not any(isinstance(each, Const) for each in options(workers)):
                _unseen(reader, name)
                return UNKNOWN
            if not any(isinstance(each, (Object, Collection)) for each in options(dataset)):
                _unseen(reader, name)
        several = isinstance(workers, Const) and workers.value != 1
        if reader.state.scenario.platform == "macos" and several and is_none(context):
            context = Const("fork")  # it chooses this on Apple's GPUs
        keywords = {
            "num_workers": workers,
            "collate_fn": trainer.attrs.get("data_collator", UNKNOWN),
            "multiprocessing_context": context,
        }
        return reader.workers.function(LOADER, Call([dataset], keywords))

    def _start(self, reader: Reader, trainer: Object, part: str, *dataset: Value) -> None:
        """Start the loader that get_train_dataloader or the like gives. A subclass may have it."""
        make = reader.objects.attribute(trainer, f"get_{part}_dataloader")
        for loader in options(reader.call(make, Call(list(dataset)))):
            reader.workers.start(loader)

    def method(self, reader: Reader, receiver: Object, name: str, call: Call) -> Optional[Value]:
        if name in ("get_train_dataloader", "get_eval_dataloader"):
            return self._loader(reader, receiver, name.split("_")[1], call.get(0, "eval_dataset"))
        part = self._framework.runs.get(name)
        if not part:
            return None
        reader.state.observed.start.sees_training = True
        if part == "eval":
            self._start(reader, receiver, part, call.get(0, "eval_dataset"))
            return UNKNOWN
        self._start(reader, receiver, part)
        if text_of(self._settings(receiver)["eval_strategy"]) in ("steps", "epoch"):
            self._start(reader, receiver, "eval", NONE)
        return UNKNOWN


class AskingTrainer(Model):
    """A trainer that is given its loaders or asks the job's objects for them, like Lightning's."""

    def __init__(self, framework: Framework, settings: Store) -> None:
        self._framework, self._settings = framework, settings

    def method(self, reader: Reader, receiver: Object, name: str, call: Call) -> Optional[Value]:
        framework, state = self._framework, reader.state
        if name not in framework.runs:
            return None
        state.observed.start.sees_training = True
        given = [
            each for value in (*call.args, *call.kwargs.values()) for each in _flattened(value)
        ]
        strategy = text_of(self._settings["strategy"]) or ""
        if re.fullmatch(framework.spawning_strategy, strategy):
            handover = WorkerStart(f"Trainer(strategy={strategy!r})", state.here, "spawn")
            reader.workers.start_for_library(handover, {"model": call.get(0, "model")})
        loaders: List[Value] = [
            value for value in given if isinstance(value, Object) and value.kind == LOADER
        ]
        found = loaders or [
            each for value in given for each in lightning_loaders(reader, value, name)
        ]
        if name == "fit" and not any(isinstance(each, Object) for each in found):
            _unseen(reader, framework.name)
        reader.workers.hand_to_library("run", Call([*found, *given]))
        return UNKNOWN


class ConfiguredTrainer(Model):
    """A model that loads its own data, with the settings of each call, as ultralytics's do."""

    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self._callbacks: List[Value] = []

    def _workers(self, reader: Reader, settings: Store, trains: bool) -> Value:
        """Return the number of workers, after the framework and the callbacks have changed it."""
        framework, scenario = self._framework, reader.state.scenario
        workers, device = settings[framework.workers], as_written(settings[framework.device])
        has_gpu = scenario.target.gpus and scenario.platform != "macos"
        if not has_gpu or (device or "").lower() in ("cpu", "mps"):
            workers = Const(0)
        arguments = Object("settings", {framework.workers: workers})
        for callback in self._callbacks if trains else ():
            reader.call(callback, Call([Object("trainer", {"args": arguments})]))
        return arguments.attrs.get(framework.workers, UNKNOWN)

    def _condition(self, settings: Store, workers: Value, call: Call) -> Optional[str]:
        framework = self._framework
        if not truth(workers) or {"cfg", "resume"} & set(call.kwargs):
            return f"{framework.workers} is above 0"
        if as_written(settings[framework.device]) is None:
            return "the job runs on one GPU"
        if re.fullmatch(framework.tiny_data, text_of(settings["data"]) or ""):
            return "the data set fills more than one batch"
        return None

    def method(self, reader: Reader, receiver: Object, name: str, call: Call) -> Optional[Value]:
        framework, state = self._framework, reader.state
        if name == "add_callback" and text_of(call.get(0, "event")) in framework.callbacks:
            self._callbacks.append(call.get(1, "func"))
        if name in ("load", "to"):
            return receiver
        if name not in framework.runs:
            return None
        state.observed.start.sees_training = True
        if call.args or "trainer" in call.kwargs:  # a trainer of the job's own
            _unseen(reader, framework.name)
            return UNKNOWN
        if name == "train":  # the other methods have keywords of their own
            check_settings(reader, framework, call)
            call = with_config(reader, call)
        settings, here = given_settings(framework, call), state.here
        workers = self._workers(reader, settings, trains=name == "train")
        # With several GPUs it trains in new programs, which do not import the script.
        several = re.search(r"\d, *-?\d", as_written(settings[framework.device]) or "")
        number = workers.value if isinstance(workers, Const) else None
        if truth(workers) is not False and not several:
            state.observed.feeds.append(
                DataLoaderCall(here, number if type(number) is int else None)
            )
            what = f"{framework.name} ({framework.workers}={number or '...'})"
            handover = WorkerStart(what, here, "", self._condition(settings, workers, call))
            reader.workers.start_for_library(handover, {})
        return UNKNOWN


def _create(reader: Reader, framework: Framework, name: str, made: Object, call: Call) -> Value:
    if framework.settings:
        made.native = BuildingTrainer(reader, framework, made, call)
    elif framework.settings_in_call:
        made.native = ConfiguredTrainer(framework)
    else:
        settings = given_settings(framework, call)
        note_requests(reader, framework, settings)
        if not (framework.asks_for_loaders and name.endswith(".Trainer")):
            return UNKNOWN
        note_devices(reader, call.kwargs)
        made.native = AskingTrainer(framework, settings)
    made.kind = name
    return made


def function(reader: Reader, name: str, call: Call) -> Optional[Value]:
    """Return the result of creating a trainer or its settings, or None for any other call."""
    made = Object(made_at=reader.state.here)
    if name.endswith(".__init__") and call.args and isinstance(call.args[0], Object):
        made = call.args[0]  # of the job's own subclass
        name, call = name.rpartition(".")[0], Call(call.args[1:], call.kwargs, call.open)
    for framework in FRAMEWORKS:
        if is_a(framework, framework.trainer, name):
            return _create(reader, framework, name, made, call)
    declared = framework_of_settings(External(name))
    if not declared:
        return None
    given: Dict[str, Value] = given_settings(
        declared, Call([], call.kwargs, call.open or len(call.args) > 1)
    )
    given["eval_strategy"] = call.kwargs.get("evaluation_strategy", given["eval_strategy"])
    made.kind = name
    made.attrs.update(given)
    note_requests(reader, declared, given)
    return made


def method(reader: Reader, receiver: Value, name: str, call: Call) -> Optional[Value]:
    """Follow save_hyperparameters, and the methods of settings. Return None for any other call."""
    if not isinstance(receiver, Object) or model_of(receiver):
        return None
    if name == "save_hyperparameters":
        ignored = call.args or call.kwargs.get("ignore")
        kept = {
            k: v
            for k, v in reader.arguments.items()
            if v is not receiver and (isinstance(v, Const) or not ignored)
        }
        receiver.attrs["hparams"] = Collection(kept, mapping=True)
        return NONE
    if name != "__post_init__" and not name.startswith("set_"):
        return None
    framework = framework_of_settings(receiver.cls or External(receiver.kind))
    if not framework:
        return None
    if name == "__post_init__":
        note_requests(reader, framework, _stored(framework, receiver))
    else:  # such as set_dataloader
        for setting in framework.defaults:
            reader.objects.set_attribute(receiver, setting, UNKNOWN)
    return receiver
