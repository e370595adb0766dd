"""Checks the settings that a job gives to a trainer, and notes what they ask of the machine."""

import re
from typing import Optional

from envdoctor.job.analysis import configs, devices, installed
from envdoctor.job.analysis.interfaces import Reader
from envdoctor.job.analysis.modelled import is_none, text_of
from envdoctor.job.analysis.refusals import nearest, refuse
from envdoctor.job.analysis.state import State
from envdoctor.job.analysis.values import (
    NONE,
    Call,
    Class,
    Collection,
    Const,
    External,
    NotConstant,
    Store,
    Value,
    concrete,
    truth,
)
from envdoctor.knowledge.frameworks import FRAMEWORKS, Framework, Request
from envdoctor.model.job import (
    Feature,
    HardwareNeed,
    Ranks,
    Refusal,
    RefusalKind,
)


def ranks_of(state: State, count: Value, what: str) -> Optional[Ranks]:
    """Return the process count that a call sets, if it is known and the call is sure to run."""
    if not isinstance(count, Const) or type(count.value) is not int or state.assumptions:
        return None
    return Ranks(count.value, what, count.file or state.here)


def note_devices(reader: Reader, settings: Store) -> None:
    """Record the number of processes that Lightning's settings ask for."""
    accelerator, state = settings.get("accelerator", Const("auto")), reader.state
    if isinstance(accelerator, Const) and accelerator.value in ("auto", "gpu", "cuda"):
        state.observed.ranks = ranks_of(state, settings.get("devices", NONE), "Trainer(devices)")


def framework_of_settings(cls: Value) -> Optional[Framework]:
    """Return the framework whose settings class this is, or is derived from."""
    bases = cls.lineage() if isinstance(cls, Class) else [cls]
    names = [base.name for base in bases if isinstance(base, External)]
    declared = (each for each in FRAMEWORKS if each.settings)
    return next((f for f in declared for name in names if is_a(f, f.settings, name)), None)


def is_a(framework: Framework, pattern: str, name: str) -> bool:
    return name.startswith(framework.packages) and bool(re.fullmatch(pattern, name))


def as_written(value: Value) -> Optional[str]:
    try:
        return str(concrete(value))
    except NotConstant:
        return None


def _makes(reader: Reader, request: Request, settings: Store) -> bool:
    """Return whether these settings are sure to make the request."""
    text = as_written(settings[request.setting])
    if text is None or not re.fullmatch(request.values, text):
        return False
    for name, _, value in (each.partition("=") for each in request.unless):
        if as_written(settings[name]) in (None, value) or (not value and truth(settings[name])):
            return False
    only_if = request.only_if
    return not only_if or bool(installed.has_passage(reader.state.scenario, only_if))


def note_requests(reader: Reader, framework: Framework, settings: Store) -> None:
    """Record the hardware that a framework insists on with these settings."""
    for request in framework.requests:
        if not _makes(reader, request, settings):
            continue
        value, on_cpu = settings[request.setting], request.fails_on_cpu
        if request.on_cpu_only_if:
            on_cpu = bool(installed.has_passage(reader.state.scenario, request.on_cpu_only_if))
        if request.feature == Feature.CUDA and reader.state.scenario.platform == "macos":
            continue  # the framework may take Apple's GPU
        what = f"{request.setting}={concrete(value)!r}"
        need = HardwareNeed(
            Feature(request.feature),
            f"{request.setting}=True (the default of {framework.name})" if is_none(value) else what,
            reader.state.here,
            library="transformers" if framework.settings else framework.packages[0],
            instead=request.instead,
            fails_on_cpu=on_cpu,
        )
        devices.notice(reader, need, value)


def given_settings(framework: Framework, call: Call) -> Store:
    return {name: call.get(None, name, Const(value)) for name, value in framework.defaults.items()}


def with_config(reader: Reader, call: Call) -> Call:
    """Put the settings in the YAML file that cfg= names in its place, if that can be read."""
    path = text_of(call.get(None, "cfg"))
    table = configs.load(reader, path, configs.PARSERS["yaml.load"], paths=False) if path else None
    if not (isinstance(table, Collection) and table.mapping):
        return call
    merged = {**table.items, **call.kwargs}
    return Call(call.args, {key: merged[key] for key in merged if key != "cfg"}, call.open)


def check_settings(reader: Reader, framework: Framework, call: Call) -> None:
    """Record the keywords of a call that the framework refuses, and the hardware that they need."""
    scenario = reader.state.scenario
    known = re.findall(r"(?m)^(\w+):", installed.text(scenario, framework.defaults_file) or "")
    unknown = [str(key) for key in call.kwargs if known and key not in known]
    renamed = installed.strings(scenario, framework.renamed_in) if unknown else set()
    for key in unknown:
        if renamed and key.isidentifier() and key not in renamed:
            refuse(reader, [Refusal(RefusalKind.UNKNOWN, key, nearest=nearest(key, known))])
    note_requests(reader, framework, given_settings(framework, call))
