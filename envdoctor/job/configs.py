"""The JSON, YAML and TOML files that the job opens. They are parsed, never executed."""

import json
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Callable, Dict, Optional

from envdoctor.job.project import read_bytes
from envdoctor.job.values import UNKNOWN, Call, Const, Object, Value, abstract
from envdoctor.model.errors import Unknown
from envdoctor.model.text import decode_config, parse_toml

if TYPE_CHECKING:
    from envdoctor.job.reader import Reader

FILE, CONTENT = "open file", "file content"


def _yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """Reads what it does not know, such as a Python object's tag, as nothing."""

    Loader.add_multi_constructor("", lambda loader, tag, node: None)
    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(error) from error


PARSERS: Dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("json.load", "json.loads"), json.loads),
    **dict.fromkeys(("yaml.load", "yaml.safe_load", "yaml.full_load"), _yaml),
    **dict.fromkeys(("tomllib.load", "tomli.load", "toml.load", "tomllib.loads"), parse_toml),
}


def _parse(reader: "Reader", name: str, source: Value) -> Value:
    path = source.attrs.get("name") if isinstance(source, Object) else None
    if not isinstance(path, Const):
        return UNKNOWN
    full = os.path.normpath(os.path.join(reader.state.world.target.cwd, str(path.value)))
    try:
        text = decode_config(read_bytes(full))
        line = text[: max(0, text.lower().find("nccl"))].count("\n") + 1
        return abstract(PARSERS[name](text), reader.state.locate(full, line))
    except (Unknown, ValueError, RecursionError):
        return UNKNOWN


def function(reader: "Reader", name: str, call: Call) -> Optional[Value]:
    if name in ("open", "io.open", "codecs.open"):
        return Object(FILE, {"name": call.get(0, "file")})
    return _parse(reader, name, call.get(0, "stream")) if name in PARSERS else None


def method(reader: "Reader", receiver: Value, name: str, call: Call) -> Optional[Value]:
    if isinstance(receiver, Const) and name in ("open", "read_text", "read_bytes"):
        return Object(FILE if name == "open" else CONTENT, {"name": receiver})
    if isinstance(receiver, Object) and receiver.kind == FILE:
        return replace(receiver, kind=CONTENT) if name == "read" else UNKNOWN
    return None
