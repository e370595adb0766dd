"""The JSON, YAML and TOML files that the job opens. They are parsed, never executed."""

import json
import os
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Callable, Dict, Optional, Tuple

from envdoctor.job.project import read_bytes
from envdoctor.job.values import UNKNOWN, Call, Const, Object, Value, abstract
from envdoctor.model.errors import Unknown
from envdoctor.model.text import decode_config, parse_toml, parse_yaml, shown_path

if TYPE_CHECKING:
    from envdoctor.job.reader import Reader

MAX_CONFIG = 100_000
FILE, CONTENT = "open file", "file content"


PARSERS: Dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("json.load", "json.loads"), json.loads),
    **dict.fromkeys(
        ("yaml.load", "yaml.safe_load", "yaml.full_load", "omegaconf.OmegaConf.load"), parse_yaml
    ),
    **dict.fromkeys(("tomllib.load", "tomli.load", "toml.load", "tomllib.loads"), parse_toml),
}


def load(reader: "Reader", name: str, parse: Callable[[str], Any]) -> Value:
    """A config's content. Each plain value knows its line, and is offered as a possible path."""
    full = os.path.normpath(os.path.join(reader.state.world.target.cwd, name))
    starts: Dict[Tuple[Any, ...], int] = {(): 0}

    def start_of(keys: Tuple[Any, ...]) -> int:
        """Each key is looked for after the one that holds it, which suits all three formats."""
        if keys not in starts:
            after = start_of(keys[:-1])
            pattern = re.compile(
                rf"(?m)^[^#\n]*?(?<![\w-])({re.escape(str(keys[-1]))})[\"']?\s*[:=\].]"
            )
            found = isinstance(keys[-1], str) and (
                pattern.search(text, text.rfind("\n", 0, after) + 1) or pattern.search(text)
            )
            starts[keys] = found.start(1) if found else after
        return starts[keys]

    def leaf(keys: Tuple[Any, ...], part: Any) -> Const:
        entry = Const(part, file=reader.state.locate(full, text.count("\n", 0, start_of(keys)) + 1))
        reader.paths.entries.append((".".join(map(str, keys)), entry))
        return entry

    try:
        text = decode_config(read_bytes(full))
        if len(text) > MAX_CONFIG:  # annotations and vocabularies are data, not settings
            return UNKNOWN
        return abstract(parse(text), leaf)
    except Unknown:  # the job may write it first
        return UNKNOWN
    except (ValueError, RecursionError) as error:
        if not reader.state.catching:
            reader.state.noticed.gaps.append(f"{shown_path(full)} cannot be parsed: {error}")
        return UNKNOWN


def function(reader: "Reader", name: str, call: Call) -> Optional[Value]:
    if name in ("open", "io.open", "codecs.open"):
        return Object(FILE, {"name": call.get(0, "file")}, made_at=reader.state.here)
    if name not in PARSERS:
        return None
    source = call.get(0, "stream")
    takes_path = name in ("omegaconf.OmegaConf.load", "toml.load") and isinstance(source, Const)
    path = (
        source if takes_path else source.attrs.get("name") if isinstance(source, Object) else None
    )
    return load(reader, str(path.value), PARSERS[name]) if isinstance(path, Const) else UNKNOWN


def method(reader: "Reader", receiver: Value, name: str, call: Call) -> Optional[Value]:
    if isinstance(receiver, Const) and name in ("open", "read_text", "read_bytes"):
        return Object(
            FILE if name == "open" else CONTENT, {"name": receiver}, made_at=reader.state.here
        )
    if isinstance(receiver, Object) and receiver.kind == FILE:
        return replace(receiver, kind=CONTENT) if name == "read" else UNKNOWN
    return None
