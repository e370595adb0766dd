"""Finds the input paths, named in the command or a config, that do not exist."""

import functools
import glob
import os
import re
from pathlib import PurePath
from typing import Dict, Iterator, List, Optional, Set, Tuple

from envdoctor.job.analysis.programs import RUNS_PROGRAM, may_change_files
from envdoctor.job.analysis.state import State
from envdoctor.job.analysis.values import Call, Collection, Const, Value, options, truth
from envdoctor.model.findings import Location
from envdoctor.model.job import MissingPath
from envdoctor.model.record import Name

MAX_PATH = 4096  # no system has a longer one
MAX_FOLDERS = 50  # the most folders in which a relative path is looked for
READS = re.compile(
    r"(io\.|codecs\.|gzip\.|PIL\.Image\.)?open|\.(open|read_text|read_bytes|iterdir)|"
    r"os\.(listdir|scandir)|(torch|numpy)\.(load|loadtxt|fromfile)|pandas\.read_\w+|h5py\.File|"
    r"omegaconf\.OmegaConf\.load|torchvision\.datasets\.ImageFolder"
)
CREATES = re.compile(
    r"mkdir|makedirs|save|dump|write|touch|download|retrieve|extract|copy|Writer|Logger|Handler|to_csv|rmtree"
)
FETCHES = re.compile(r"download|retrieve|extractall|unpack|untar|unzip")
# A call with such a name does not create a path that it is given. Any other library call may.
ONLY_LOOKS = re.compile(
    r"(os\.path|pathlib|glob|logging|argparse)\.|(str|print|len|repr|isinstance|os\.(fspath|walk))$"
    r"|\.(format|join\w*|r?glob|info|debug|warning|\w*split|\w+with|\w*strip|lower|replace|append"
    r"|resolve|absolute|expanduser|with_\w+|add_argument|get|update)$"
    r"|.*\.(from_\w+|load|read\w*|imread|ImageFolder|DatasetFolder)$"
)
TESTS = re.compile(r"\.(exists|isfile|isdir|is_file|is_dir)$")
INPUT = re.compile(
    r"data|root|input|train|val|test|eval|ann|label|image|img|vocab|corpus|pretrain|resume|weights|config|list"
)
PLACE = re.compile(r"(dir|path|root|file|folder|directory|list)s?($|_)")
OUTPUT = re.compile(
    r"(^|[._-])(out|output|save|log|logs|logging|result|results|cache|work|dest|export|tmp|temp|exp|experiments?|run|class_data|checkpoint_?dir|default_root|dirpath|url|hub|repo|class_path)"
)
KEYWORDS = ("none", "null", "auto", "latest", "last", "best")  # values that are not paths
HUB_NAME = re.compile(r"[\w-][\w.-]*(/[\w.-]+)?")
EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{0,10}$")


def _is_within(path: str, folder: str) -> bool:
    return f"{path}{os.sep}".startswith(folder + os.sep)


def _related(one: str, other: str) -> bool:
    return _is_within(one, other) or _is_within(other, one)


class _Kind(Name):
    """What a library call does with the paths that it is given, as far as its name shows."""

    CREATES = "creates"
    READS = "reads"
    TESTS = "tests"
    LOOKS = "looks"
    UNKNOWN = "unknown"


@functools.lru_cache(maxsize=4096)
def _kind_of(name: str) -> _Kind:
    if CREATES.search(name):
        return _Kind.CREATES
    if READS.fullmatch(name):
        return _Kind.READS
    if TESTS.search(name):
        return _Kind.TESTS
    return _Kind.LOOKS if ONLY_LOOKS.match(name) else _Kind.UNKNOWN


def _creates_files(kind: _Kind, call: Call) -> bool:
    mode = call.get(1, "mode") if kind is _Kind.READS else None
    write_mode = isinstance(mode, Const) and re.fullmatch(r"[wax][bt+:a-z]*", str(mode.value))
    may_download = "download" in call.kwargs and truth(call.kwargs["download"]) is not False
    return bool(write_mode or kind is _Kind.CREATES or may_download)


def _named_as_input(key: str, text: str) -> bool:
    """Whether a flag or a config key, with its value, looks like the path of an input."""
    key = key.lower()
    last = re.sub(r"(\.\d{1,9}){1,100}$", "", key).rpartition(".")[2]  # without list indices
    local = text.startswith((".", "/", "~")) or EXTENSION.search(text) or text.count("/") > 1
    may_be_on_hub = re.search(r"name|model|tokenizer|pretrain|dataset$", last)
    if may_be_on_hub and HUB_NAME.fullmatch(text) and not local:
        return False
    if text.lower() in KEYWORDS or (" " in text and "/" not in text):
        return False
    is_path = (local and "/" in text.replace("\\", "/")) or PLACE.search(last)
    return bool(is_path and INPUT.search(key) and not OUTPUT.search(key.lstrip("-")))


def _found_nearby(entry: Const, cwd: str, folders: List[str]) -> bool:
    """Whether it matches a file as a pattern or a prefix, here, by its config or in a folder."""
    bases = [cwd, *folders]
    if entry.file:
        bases.append(os.path.dirname(os.path.abspath(entry.file.file)))
    patterns = (os.path.join(glob.escape(base), str(entry.value)) for base in bases)
    return any(glob.glob(pattern) or glob.glob(f"{pattern}.*") for pattern in patterns)


class Paths:
    """Collects the values that may be paths, and what the job does with them."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.entries: List[Tuple[str, Const]] = []  # the values in the configs and the command
        self._opened: Dict[str, Location] = {}
        self._created: Set[str] = set()
        self._tested: Set[str] = set()
        self._given_away: List[Value] = []  # to library calls, which may create them
        self._fetches = False  # the job has started a program or a download, which may create any

    def _full(self, value: Value) -> Optional[str]:
        """Return the absolute path, or None if the value is not a plain path on this system."""
        if not isinstance(value, Const) or not isinstance(value.value, (str, PurePath)):
            return None
        text = str(value.value)
        if (
            not text
            or re.search(r"://|[\0\n${}%<>]", text)
            or (os.name != "nt" and re.match(r"\w:|\\\\", text))
        ):
            return None
        text = os.path.expanduser(text.replace("\\", os.sep))
        return os.path.normpath(os.path.join(self.state.scenario.target.cwd, text))

    def given(self, key: str, value: Value) -> None:
        """Record the value of a command-line flag."""
        for each in value.values if isinstance(value, Collection) else [value]:
            if isinstance(each, Const):
                self.entries.append((f"--{key}", each))

    def called(self, name: str, call: Call) -> None:
        """Record whether a library call creates, tests or opens the paths that it is given."""
        kind, state = _kind_of(name), self.state
        if kind is _Kind.UNKNOWN or kind is _Kind.CREATES:
            runs = name.startswith(("subprocess.", "os.")) and RUNS_PROGRAM.fullmatch(name)
            fetches = (
                may_change_files(call) if runs else kind is _Kind.CREATES and FETCHES.search(name)
            )
            self._fetches |= bool(fetches)
        if _creates_files(kind, call):
            for value in (*call.args, *call.kwargs.values()):
                self._created.update(filter(None, map(self._full, options(value))))
        elif kind is _Kind.UNKNOWN:
            by_torchvision = name.startswith("torchvision.datasets.")  # only with `download`
            self._given_away += () if by_torchvision else (*call.args, *call.kwargs.values())
        elif kind is not _Kind.LOOKS:
            first = self._full(call.get(0, "root"))
            if first and kind is _Kind.TESTS:
                self._tested.add(first)
            elif first and state.certain and not state.catching and not self._fetches:
                self._opened.setdefault(first, state.here)

    def _may_be_created(self, path: str) -> bool:
        given = (self._full(each) for value in self._given_away for each in options(value))
        return self._fetches or any(other and _is_within(other, path) for other in given)

    def _is_part_of_a_name(self, text: str) -> bool:
        """Whether the job builds another file's name from this word, as in Video_default."""
        cwd = self.state.scenario.target.cwd
        used = (
            path[len(cwd) :] for path in (*self._created, *self._tested) if _is_within(path, cwd)
        )
        names = {name for path in used for name in path.split(os.sep)} - {text}
        return bool(re.fullmatch(r"[\w-]+", text)) and any(text in name for name in names)

    def missing(self) -> Iterator[MissingPath]:
        """Yield each input path that does not exist, and that the job does not create."""
        cwd = self.state.scenario.target.cwd
        # That the job writes in the working directory says nothing about a folder below it.
        created = [path for path in self._created if not _is_within(cwd, path.rstrip(os.sep))]
        named = dict.fromkeys(filter(None, (self._full(entry) for _, entry in self.entries)))
        folders = list(filter(os.path.isdir, named))[:MAX_FOLDERS]
        reported: Set[str] = set()
        for key, entry in self.entries:
            path = self._full(entry)
            if not path or len(path) > MAX_PATH or path in reported or os.path.lexists(path):
                continue
            if any(_related(path, other) for other in created):
                continue
            opened = next((at for each, at in self._opened.items() if _is_within(each, path)), None)
            if not opened and (
                not _named_as_input(key, str(entry.value))
                or _found_nearby(entry, cwd, folders)
                or self._is_part_of_a_name(str(entry.value))
            ):
                continue
            reported.add(path)
            required = not entry.file and not any(_related(path, p) for p in self._tested)
            required = required and not self._may_be_created(path)
            yield MissingPath(str(entry.value), key, entry.file, opened, bool(opened) or required)
