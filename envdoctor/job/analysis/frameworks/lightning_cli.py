"""Follows LightningCLI, which builds the job's objects from its configs and flags."""

import ast
import contextlib
from typing import Dict, List, Optional

from envdoctor.formats.text import parse_yaml
from envdoctor.job.analysis import configs, installed
from envdoctor.job.analysis.interfaces import Reader
from envdoctor.job.analysis.parsers.parsing import words_of
from envdoctor.job.analysis.refusals import nearest, refuse
from envdoctor.job.analysis.trainer_settings import note_devices
from envdoctor.job.analysis.values import (
    NONE,
    UNKNOWN,
    Call,
    Class,
    Collection,
    Const,
    Function,
    Object,
    Value,
    abstract,
)
from envdoctor.model.job import Refusal, RefusalKind, UnseenLoader

# With any other keyword, LightningCLI may have other options, or take its arguments elsewhere.
PLAIN_KEYWORDS = {
    *("model_class", "datamodule_class", "trainer_defaults", "seed_everything_default"),
    *("save_config_callback", "save_config_kwargs", "auto_configure_optimizers"),
}
OWN_OPTIONS = (
    *("config", "print_config", "help", "seed_everything", "ckpt_path", "weights_only"),
    *("trainer", "model", "data", "optimizer", "lr_scheduler"),
)
IN_ANY_SECTION = ("help", "class_path", "init_args", "dict_kwargs")


def _merge(into: Collection, more: Value) -> None:
    if not isinstance(more, Collection):
        return
    for key, value in more.items.items():
        old = into.items.get(key)
        if isinstance(old, Collection) and old.mapping and isinstance(value, Collection):
            _merge(old, value)
        else:
            into.items[key] = value


def _cli_settings(reader: Reader) -> Collection:
    """Return LightningCLI's settings from its configs and --section.key flags. Later ones win."""
    settings = Collection({}, mapping=True)
    words = [
        part
        for word in reader.library.argv
        for part in (word.split("=", 1) if word[:1] == "-" else [word])
    ]
    for flag, text in zip(words, words[1:]):
        if flag in ("-c", "--config"):
            reader.paths.given("config", Const(text))
            reader.paths.called("open", Call([Const(text)]))
            loaded = configs.load(reader, text, configs.PARSERS["yaml.load"])
            _merge(
                settings,
                loaded.items.get("fit", loaded) if isinstance(loaded, Collection) else loaded,
            )
        elif flag.startswith("--"):
            with contextlib.suppress(ValueError):
                nested = parse_yaml(text)
                for key in reversed(flag[2:].split(".")):
                    nested = {key: nested}
                _merge(settings, abstract(nested))
    return settings


def _build(reader: Reader, cls: Value, section: Value) -> Value:
    """Create an object from its section of the settings, as LightningCLI does."""
    given = dict(section.items) if isinstance(section, Collection) else {}
    named, inner = given.pop("class_path", None), given.pop("init_args", None)
    if isinstance(named, Const):
        module, _, name = str(named.value).rpartition(".")
        cls = reader.objects.attribute(
            reader.import_module(module) if module else reader.state.module, name
        )
    given.update(inner.items if isinstance(inner, Collection) else {})
    return reader.call(cls, Call([], given)) if isinstance(cls, Class) else UNKNOWN


def _parameters(constructor: Optional[ast.AST]) -> Optional[List[str]]:
    """Return the names that a constructor takes, or None if it may take any."""
    if not isinstance(constructor, ast.FunctionDef):
        return None
    taken = constructor.args
    names = [each.arg for each in (*taken.args[1:], *taken.kwonlyargs)]
    return None if taken.vararg or taken.kwarg else names


def _sections(reader: Reader, package: str, call: Call) -> Dict[str, List[str]]:
    """Return the keys of the trainer's, the model's and the data's section, if they are known."""
    trainer = installed.lineage(reader.state.scenario, f"{package}.Trainer")
    methods = trainer[-1].node.body if trainer else []
    constructors: Dict[str, Optional[ast.AST]] = {
        "trainer": next((m for m in methods if getattr(m, "name", "") == "__init__"), None)
    }
    for section, cls in (
        ("model", call.get(0, "model_class")),
        ("data", call.get(1, "datamodule_class")),
    ):
        own = cls.names.get("__init__") if isinstance(cls, Class) else None
        if isinstance(own, Function) and not own.decorators:
            constructors[section] = own.node
    keys = {section: _parameters(each) for section, each in constructors.items()}
    return {section: names for section, names in keys.items() if names is not None}


def _refuse_flags(reader: Reader, package: str, call: Call) -> None:
    """Refuse a key that its section lacks, and a key that is given without its section."""
    words = words_of(reader) or []
    flags = [word.partition("=")[0] for word in words if word.startswith("--")]
    is_plain = not call.open and len(call.args) < 3 and set(call.kwargs) <= PLAIN_KEYWORDS
    if not is_plain or not flags or "-h" in words or any(f.endswith("help") for f in flags):
        return
    sections = _sections(reader, package, call)
    known = [f"--{section}.{key}" for section, keys in sections.items() for key in keys]
    for flag in flags:
        first, key, *_ = [*flag[2:].rstrip("+").split("."), ""]
        if key:  # any name may be abbreviated
            names = (*sections.get(first, [key]), *IN_ANY_SECTION)
            wrong = not any(name.startswith(key) for name in names)
            meant = nearest(flag, known)
        else:
            meant = tuple(each for each in known if each.endswith(f".{first}"))
            wrong = bool(meant) and not any(name.startswith(first) for name in OWN_OPTIONS)
        if wrong:
            refuse(reader, [Refusal(RefusalKind.UNKNOWN, flag, nearest=meant)])


def _run_cli(reader: Reader, call: Call) -> None:
    if "fit" not in reader.library.argv[:3]:
        return
    sections = _cli_settings(reader).items
    trainer = sections.get("trainer")
    note_devices(reader, trainer.items if isinstance(trainer, Collection) else {})
    model = _build(reader, call.get(0, "model_class"), sections.get("model", NONE))
    data = _build(reader, call.get(1, "datamodule_class"), sections.get("data", NONE))
    notes, here = reader.state.observed.start, reader.state.here
    notes.sees_training = True
    if not isinstance(reader.workers.hand_to_library("fit", Call([model, data])), Object):
        notes.unseen_loaders.append(UnseenLoader("LightningCLI", here))


def function(reader: Reader, name: str, call: Call) -> Optional[Value]:
    """Follow LightningCLI, or the constructor of a subclass. Return None for any other call."""
    if name.endswith(".LightningCLI.__init__"):
        call = Call(call.args[1:], call.kwargs, call.open)
    elif name.endswith(".LightningCLI"):
        _refuse_flags(reader, name.partition(".cli.")[0], call)
    else:
        return None
    _run_cli(reader, call)
    return UNKNOWN
