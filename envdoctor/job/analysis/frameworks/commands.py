"""Judges the arguments of the frameworks' own commands, such as `yolo train` and `trl sft`."""

import re

from envdoctor.job.analysis import installed
from envdoctor.job.analysis.interfaces import Reader
from envdoctor.job.analysis.parsers.dataclass_parsers import DataclassParser
from envdoctor.job.analysis.parsers.parsing import word_value
from envdoctor.job.analysis.trainer_settings import check_settings
from envdoctor.job.analysis.values import Call, Const, External, Object, abstract, sequence
from envdoctor.knowledge.frameworks import TRL_LAUNCHERS, ULTRALYTICS
from envdoctor.model.job import RefusalKind

DATACLASSES = re.compile(r"dataclass_types = \(([\w\s,]+)\)")


def _yolo(reader: Reader) -> None:
    words = reader.library.argv
    pairs = [word.partition("=") for word in words]
    if not set(words) & set(ULTRALYTICS.runs) or any(w[:1] in "=-" or w[-1] == "=" for w in words):
        return
    given = {key: word_value(reader, value) for key, equals, value in pairs if equals}
    check_settings(reader, ULTRALYTICS, Call([], given))


def _trl(reader: Reader, script: str, is_launched: bool) -> None:
    """Parse the arguments as one of TRL's scripts does. `trl` gives the rest to a launcher."""
    scenario, notes = reader.state.scenario, reader.state.observed.start
    source = installed.text(scenario, f"trl/scripts/{script}.py") or ""
    listed = DATACLASSES.search(source)
    if not listed or "add_argument" in source:
        return
    classes = [External(f"trl.{name}") for name in re.findall(r"\w+", listed[1])]
    defined = [External(f"trl.scripts.{script}.{each.name[4:]}") for each in classes]
    chosen = (b if f"class {a.name[4:]}" in source else a for a, b in zip(classes, defined))
    parser = DataclassParser(reader, Call([sequence(chosen)]))
    words = abstract(reader.library.argv[is_launched:])
    call = Call([words], {"fail_with_unknown_args": Const(False)})
    parser.method(reader, Object(), "parse_args_and_config", call)
    if is_launched:
        launchers = "".join(installed.text(scenario, file) or "" for file in TRL_LAUNCHERS)
        notes.refusals[:] = [
            refusal
            for refusal in notes.refusals
            if refusal.kind not in (RefusalKind.SURPLUS, RefusalKind.UNKNOWN)
            or (refusal.nearest and refusal.argument[2:].replace("-", "_") not in launchers)
        ]


def follow(reader: Reader) -> bool:
    """Follow the job's command, if it is one of a framework's. Return whether it is."""
    launch, words = reader.state.scenario.launch, reader.library.argv
    module = launch.module or ""
    script = re.fullmatch(r"trl\.scripts\.(\w+)", module)
    if module == "ultralytics.cfg":
        _yolo(reader)
    elif script:
        _trl(reader, script[1], is_launched=False)
    elif module.startswith("trl.cli") and words and words[0].isidentifier():
        _trl(reader, words[0], is_launched=True)
    else:
        return False
    return True
