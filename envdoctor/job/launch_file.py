"""Lists the commands in a .sh or .bat file, with its variables filled in. Nothing is run."""

import os
import re
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from envdoctor.model.errors import UsageError
from envdoctor.model.findings import Location
from envdoctor.model.text import decode_config, shown_path, split_lines

MAX_BYTES, MAX_WORD = 2**20, 2**16
SH_WORD = re.compile(
    r"""(?P<word>(?:\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`|\$\{[^}]*\}|'[^']*'|"""
    r""""(?:\$\((?:[^()]|\([^()]*\))*\)|\\.|[^"\\])*"|\\.|[^\s;&|<>()'"\\])+)|(?P<end>[;&|()]+)|(?P<redirect>[<>]+&?)"""
)
BAT_WORD = re.compile(
    r"""(?P<word>(?:"[^"]*"?|\^.|[^\s&|<>"])+)|(?P<end>[&|]+)|(?P<redirect>[<>]+&?)"""
)
SH_VARIABLE = re.compile(r"\$\{(\w+|[@*])(?::?[-=]([^}]*))?\}|\$([A-Za-z_]\w*|[\d@*])")
OWN_FOLDER = re.compile(r"""\$\(\s*dirname\s+"?\$\{?(0|BASH_SOURCE(\[0\])?)\}?"?\s*\)|%~dp0""")
PREFIXES = {"then", "do", "else", "exec", "time", "nohup", "env", "call", "srun", "{"}


class Command(NamedTuple):
    words: Tuple[str, ...]
    written_at: Tuple[Location, ...]  # each word's line, or that of the variable that it holds
    env: Dict[str, str]
    cwd: Optional[str]
    location: Location


def read_settings(path: str) -> str:
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > MAX_BYTES:
            raise UsageError(f"{path} does not exist, or is not a file of under 1 MiB")
        with open(path, "rb") as file:
            return decode_config(file.read())
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from error


def _statements(text: str, bat: bool) -> Iterator[List[Tuple[str, int]]]:
    """Each simple command, as its raw words with their line numbers."""
    words: List[Tuple[str, int]] = []
    for number, line in enumerate(split_lines(text), 1):
        line = line.strip()
        continues = line.endswith("^" if bat else "\\")
        comment = bat and not words and re.match(r"@?(rem\b|::)", line, re.IGNORECASE)
        redirected = False
        for token in (
            ()
            if comment
            else (BAT_WORD if bat else SH_WORD).finditer(line[: -1 if continues else None])
        ):
            if not bat and token[0].startswith("#"):
                continues = False
                break
            if token["word"] and not redirected and not re.match(r"\d[<>]", line[token.start() :]):
                words.append((token["word"], number))
            redirected = bool(token["redirect"])
            if token["end"] and words:
                yield words
                words = []
        if words and not continues:
            yield words
            words = []
    if words:
        yield words


class _Script:
    def __init__(self, path: str, arguments: Sequence[str], env: Dict[str, str]) -> None:
        self.path, self.bat = os.path.abspath(path), not path.lower().endswith(".sh")
        self.arguments, self.exported = list(arguments), dict(env)
        self.values = {**os.environ, **env, **{str(n): a for n, a in enumerate([path, *arguments])}}
        self.set_at: Dict[str, int] = {}
        self.cwd: Optional[str] = None

    def _name(self, name: str) -> str:
        return name.upper() if self.bat else name

    def _fill(self, text: str) -> str:
        if self.bat:
            return re.sub(
                r"%~?(\d)|%(\w+)%", lambda m: self.values.get(self._name(m[1] or m[2]), ""), text
            )
        return SH_VARIABLE.sub(
            lambda m: self.values.get(m[1] or m[3]) or (m[2] or "").strip("\"'"), text
        )

    def expand(self, raw: str, split: bool = True) -> List[str]:
        if raw.strip('"') in ("$@", "${@}", "$*", "%*"):
            return self.arguments
        raw = OWN_FOLDER.sub(lambda _: os.path.join(os.path.dirname(self.path), ""), raw)
        if self.bat:
            text = self._fill(re.sub(r"\^(.)", r"\1", raw)).replace("\\", os.sep)
            parts = re.findall(r'(?:"[^"]*"|[^\s"])+', text) if split else [text]
            return [part.replace('"', "")[:MAX_WORD] for part in parts]
        pieces = re.findall(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|(?:\$\{[^}]*\}|[^'"\\])+""", raw)
        filled = (
            p[1:-1]
            if p[0] == "'"
            else p[1:]
            if p[0] == "\\"
            else self._fill(p[1:-1] if p[0] == '"' else p)
            for p in pieces
        )
        text = "".join(filled)[:MAX_WORD]
        return (
            text.split()
            if split and not re.search(r"""['"\\]""", raw)
            else [os.path.expanduser(text)]
        )

    def assign(self, raw: str, line: int, export: bool) -> None:
        name, _, value = (raw.strip('"') if self.bat and raw.startswith('"') else raw).partition(
            "="
        )
        name = self._name(name)
        if "=" in raw:
            # cmd keeps the quotes in a value, and they group its words where it is used.
            self.values[name] = (
                self._fill(value)[:MAX_WORD] if self.bat else "".join(self.expand(value, False))
            )
            self.set_at[name] = line
        if (export or name in os.environ) and name in self.values and re.fullmatch(r"\w+", name):
            self.exported[name] = self.values[name].replace("\0", "")

    def line_of(self, raw: str, line: int) -> Location:
        used = (self._name(name) for name in re.findall(r"[$%]\{?(\w+)", raw))
        return Location(
            shown_path(self.path), next((self.set_at[n] for n in used if n in self.set_at), line)
        )

    def follow(self, raw: List[Tuple[str, int]]) -> Optional[Command]:
        while raw and raw[0][0].lower().lstrip("@") in PREFIXES:
            raw = raw[1:]
        first = raw[0][0].lower().lstrip("@") if raw else ""
        if self.bat and first == "set":
            self.assign(" ".join(word for word, _ in raw[1:]), raw[0][1], export=True)
            return None
        if first == "export" or all(re.match(r"\w+=", word) for word, _ in raw):
            for word, line in raw[first == "export" :]:
                self.assign(word, line, export=first == "export")
            return None
        words = [
            (word, self.line_of(text, line))
            for text, line in raw
            for word in self.expand(text, not re.match(r"\w+=", text))
        ]
        place = os.path.normpath(
            os.path.join(self.cwd or os.getcwd(), words[-1][0] if words else "")
        )
        if first in ("cd", "pushd"):
            self.cwd = place if len(words) > 1 and os.path.isdir(place) else self.cwd
        elif re.search(r"(bin|Scripts)[/\\]activate(\.bat)?$", place) and os.path.exists(place):
            self.values["PATH"] = self.exported["PATH"] = (
                os.path.dirname(place) + os.pathsep + self.values.get("PATH", "")
            )
        elif words:
            texts, lines = zip(*words)
            return Command(
                texts,
                lines,
                dict(self.exported),
                self.cwd,
                Location(shown_path(self.path), raw[0][1]),
            )
        return None


def commands_in(path: str, arguments: Sequence[str], env: Dict[str, str]) -> Iterator[Command]:
    script = _Script(path, arguments, env)
    commands = map(script.follow, _statements(read_settings(path).replace("\0", ""), script.bat))
    return filter(None, commands)
