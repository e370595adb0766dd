"""A text file's content, in a form that can be edited and written back as it was."""

import codecs
import difflib
import io
import re
import sys
import tokenize
from dataclasses import dataclass
from typing import Any, Callable, Dict, List


@dataclass(frozen=True)
class Files:
    """The fact through which a fix reads a file. read() raises Unknown if it cannot."""

    read: Callable[[str], bytes]
    exists: Callable[[str], bool]


def split_lines(text: str) -> List[str]:
    """Lines with their ends, as Python and shells count them: a form feed ends no line."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


def source_encoding(data: bytes) -> str:
    """The encoding of Python source. Raises SyntaxError where Python would."""
    return tokenize.detect_encoding(io.BytesIO(data).readline)[0]


def decode_config(data: bytes) -> str:
    """Read a config as editors save it. Its keys and the values that matter here are ASCII."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")


def parse_toml(text: str) -> Dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return tomllib.loads(text)


def unified_diff(path: str, before: bytes, after: bytes) -> str:
    def lines(data: bytes) -> List[str]:
        try:
            text = data.decode(source_encoding(data), errors="replace")
        except SyntaxError:
            text = decode_config(data)
        return [line.rstrip("\r\n") for line in split_lines(text)]

    return "\n".join(difflib.unified_diff(lines(before), lines(after), path, path, lineterm=""))
