"""The step that makes a new virtual environment, under a name that is free."""

import glob
import os
import secrets
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, List, Optional, Set, Tuple

from envdoctor.apply.base import Change, Trace, TraceKind, Workplace
from envdoctor.apply.package_files import inventory
from envdoctor.apply.running import end_leftovers, run
from envdoctor.formats.text import read_text, shown_path
from envdoctor.model.errors import StepFailed
from envdoctor.model.plans import Preview
from envdoctor.process.scratch import remove_scratch

MARK = "made-by-envdoctor"  # a file in the environment, which tells it from a later one of its name
PATHS_FILE = "envdoctor-project.pth"
# These would make uv empty the folder, fill it otherwise, or install somewhere else.
IGNORED_VARIABLES = ("UV_VENV_CLEAR", "UV_VENV_SEED", "UV_SYSTEM_PYTHON", "UV_TORCH_BACKEND")
# Installers and Python itself add these to an environment that is in use.
ADDED_IN_USE = {".lock", "share", "etc", "include", "Include", "man", "__pycache__"}


def python_in(folder: str) -> str:
    parts = ("Scripts", "python.exe") if sys.platform == "win32" else ("bin", "python")
    return os.path.join(folder, *parts)


def site_in(folder: str) -> str:
    """Return the site-packages of a virtual environment, or "" if it has none."""
    parts = ("Lib",) if sys.platform == "win32" else ("lib", "python*")
    return next(iter(glob.glob(os.path.join(glob.escape(folder), *parts, "site-packages"))), "")


def paths_text(folders: Tuple[str, ...]) -> bytes:
    """Return a .pth file. Python would run a line that begins with `import`, so none does."""
    lines = (os.path.abspath(each) for each in folders if len(each.splitlines()) == 1)
    return b"".join(os.fsencode(line) + b"\n" for line in lines)


def _contents(folder: str) -> Set[str]:
    """Return the names of an environment's packages, and of the entries at its top."""
    return {*inventory(site_in(folder), False).values(), *os.listdir(folder)} - ADDED_IN_USE


@dataclass
class EnvironmentTrace(Trace):
    kind: ClassVar[TraceKind] = TraceKind.ENVIRONMENT
    folder: str
    token: str
    contents: List[str] = field(default_factory=list)  # when the step was finished

    @property
    def is_there(self) -> bool:
        marked = read_text(Path(self.folder, MARK)) == self.token
        return marked and not os.path.islink(self.folder)

    def describe(self) -> str:
        return f"Remove the environment {self.folder}"

    def touches(self) -> Tuple[str, ...]:
        return (self.folder,)

    def left_broken(self, place: Workplace) -> bool:
        return not self.contents

    def revert(self, place: Workplace, finished: bool) -> None:
        end_leftovers(place)
        if not self.is_there:  # it is gone, or is someone else's, or the mark was not yet written
            is_folder = os.path.isdir(self.folder) and not os.path.islink(self.folder)
            mark = Path(self.folder, MARK)
            if not finished and is_folder and set(os.listdir(self.folder)) <= {MARK}:
                mark.unlink(missing_ok=True)
                os.rmdir(self.folder)
            return
        added = sorted(_contents(self.folder).difference(self.contents)) if self.contents else []
        if added:
            raise StepFailed(
                f"{self.folder} was left as it is, because you have added to it since the fix: "
                f"{', '.join(added[:8])}. If you do not need that, delete the folder yourself"
            )
        # The mark goes last, so that an undo which is cut short can be completed.
        for entry in [each for each in Path(self.folder).iterdir() if each.name != MARK]:
            if entry.is_dir() and not entry.is_symlink():
                remove_scratch(entry)
            else:
                entry.unlink()
        if os.listdir(self.folder) != [MARK]:
            raise StepFailed(f"some files in {self.folder} are in use, and could not be removed")
        os.unlink(os.path.join(self.folder, MARK))
        os.rmdir(self.folder)


class MakeEnvironment(Change):
    """Create a folder, and run the commands that make it an environment with its packages."""

    folder: str
    about: str  # its Python and its packages, in words
    commands: Tuple[Tuple[str, ...], ...]
    if_possible: Tuple[str, ...] = ()  # one more command, which may fail
    paths: Tuple[str, ...] = ()  # the project's folders that are put on sys.path
    variables: Tuple[Tuple[str, str], ...] = ()
    download_bytes: Optional[int] = None
    NOT_SHOWN = ("commands", "if_possible", "variables")  # an address may hold a login

    def preview(self) -> Preview:
        description = f"Create the environment {shown_path(self.folder)}, with {self.about}"
        return Preview("make-environment", description, download_bytes=self.download_bytes)

    def touches(self) -> Tuple[str, ...]:
        return (self.folder,)

    def prepare(self, place: Workplace) -> Trace:
        if os.path.lexists(self.folder):
            raise StepFailed(f"{self.folder} already exists, and was left as it is")
        return EnvironmentTrace(self.folder, secrets.token_hex(16))

    def fill(self, place: Workplace) -> None:
        """Run the commands. A scratch environment is made with this alone."""
        env = {name: text for name, text in os.environ.items() if name not in IGNORED_VARIABLES}
        env.update(self.variables)
        for argv in self.commands:
            run(argv, place, env=env, follow=True)
        if self.if_possible:
            try:
                run(self.if_possible, place, env=env, follow=True)
            except StepFailed as error:
                place.progress(str(error))
        if self.paths:
            Path(site_in(self.folder), PATHS_FILE).write_bytes(paths_text(self.paths))

    def perform(self, trace: Trace, place: Workplace) -> None:
        assert isinstance(trace, EnvironmentTrace)
        os.mkdir(self.folder)
        Path(self.folder, MARK).write_text(trace.token)
        self.fill(place)
        trace.contents = sorted(_contents(self.folder))
