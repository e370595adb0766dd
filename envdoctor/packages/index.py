"""Asks the package index through uv. Nothing here touches the user's environment."""

import itertools
import os
import re
import sys
from pathlib import Path
from typing import Dict, Iterable, Optional, Sequence, Set, Tuple

from envdoctor.model.errors import Unknown
from envdoctor.model.python import Interpreter, canonical_name, packages_in
from envdoctor.model.record import Record
from envdoctor.model.shell import hide_credentials
from envdoctor.packages.index_settings import IndexSettings
from envdoctor.packages.installed import Distribution, Installed, parse_version
from envdoctor.packages.uv import Runner, uv_program
from envdoctor.process.child import lines_of

ABOUT_THE_PACKAGES = (
    r"No solution found|Failed to (build|install|extract|parse (metadata|:))|wheel is invalid"
    r"|build backend returned an error|metadata name .{0,200} does not match"
)
LOCKED_OUT = r"network was disabled|lack of valid authentication"
UNREACHABLE = r"Failed to (fetch|download)|error sending request|[Nn]etwork"
ONLY_SOURCE = r"Wheels\s+are\s+required\s+for\s+`([\w.-]+)`"
# A network that is down must be reported at once, and not after minutes of retries.
IMPATIENT = {"UV_HTTP_RETRIES": "1", "UV_HTTP_CONNECT_TIMEOUT": "5"}
_NUMBERS = itertools.count()  # for the names of files, since indexes may share a folder


class Release(Record):
    version: str
    date: Optional[str] = None  # as 2024-02-06T00:26:44Z. Some mirrors do not say


def _has_no_answer(output: str) -> bool:
    """Return whether uv failed over the packages, and not over the network or its settings."""
    return bool(re.search(ABOUT_THE_PACKAGES, output)) and not re.search(LOCKED_OUT, output)


class Index:
    """Finds releases, solves requirements, and unpacks candidates into a scratch folder."""

    def __init__(
        self,
        folder: Path,
        interpreter: Interpreter,
        settings: IndexSettings,
        runner: Runner,
        wheels_only: Sequence[str],
    ) -> None:
        """Packages that are not in wheels_only may be built, so runner must then contain uv.

        An interpreter without a path stands for a Python that has not been fetched yet.
        """
        self._folder, self._interpreter, self._settings = folder, interpreter, settings
        self._runner, self._wheels_only = runner, wheels_only
        self._releases: Dict[Tuple[str, ...], Optional[Release]] = {}
        self._unpacked: Dict[Tuple[str, str], Optional[Distribution]] = {}
        self._numbers = _NUMBERS
        self.only_source: Set[str] = set()  # the packages that were wanted, and have no wheel
        self.refusal = ""  # what uv said when it last had no answer
        (folder / "uv.toml").touch()  # or uv would read the settings of a folder above this one

    def _file(self, lines: Iterable[str]) -> str:
        path = self._folder / f"{next(self._numbers)}.txt"
        path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return path.name  # uv splits the value of --constraint at spaces

    def _ask(self, command: str, *arguments: str, python: str = "") -> Optional[str]:
        """Return uv's output, or None if it finds no solution or cannot build a package."""
        common = ["--python", python or self._interpreter.path or sys.executable]
        common += [] if self._interpreter.path else ["--python-version", self._interpreter.version]
        common += ["--color", "never", "--no-progress"]
        common += [f"--only-binary={name}" for name in self._wheels_only]
        argv = [uv_program(), "pip", command, *common, *self._settings.for_uv, *arguments]
        impatient = {name: value for name, value in IMPATIENT.items() if name not in os.environ}
        finished = self._runner(argv, {**impatient, **dict(self._settings.uv_variables)})
        text = finished.output.decode(errors="replace")
        if not finished.failure:
            return text
        if not _has_no_answer(" ".join(text.split())) or finished.timed_out:
            said = [line for line in lines_of(finished.output) if not line.startswith("Using ")]
            reason = hide_credentials(said[-1] if said else f"uv {finished.failure}")
            if re.search(UNREACHABLE, text):
                raise Unknown(f"the package index cannot be reached ({reason})")
            raise Unknown(f"the package index could not be read ({reason})")
        self.refusal = " ".join(text.split())
        self.only_source.update(map(canonical_name, re.findall(ONLY_SOURCE, text)))
        return None

    def release(
        self, name: str, versions: str, lowest: bool = False, before: Optional[str] = None
    ) -> Optional[Release]:
        """Return the highest or lowest of these versions that suits the interpreter.

        before is a date, which leaves out later releases.
        """
        options = ["--resolution", "lowest" if lowest else "highest"]
        options += ["--exclude-newer", before] if before else []
        key = (name, versions, *options)
        if key not in self._releases:
            options += ["--no-deps", "--prerelease", "disallow", "--format", "pylock.toml"]
            text = self._ask("compile", self._file([name + versions]), *options) or ""
            version = re.search(r'^version = "([^"]+)"', text, re.MULTILINE)
            date = max(re.findall(r"upload-time = ([\dT:-]+)", text), default=None)
            self._releases[key] = Release(version[1], date and f"{date}Z") if version else None
        return self._releases[key]

    def _described(self, installed: Installed) -> Path:
        """Return a folder with only the metadata of these packages, for uv to start from.

        A requirement that is already broken is left out, or uv would mend that too.
        """
        folder = self._folder / str(next(self._numbers))
        for each in installed.values():
            record = folder / f"{each.name.replace('-', '_')}-{each.version}.dist-info"
            lines = ["Metadata-Version: 2.1", f"Name: {each.name}", f"Version: {each.version}"]
            for needed in filter(installed.satisfies, each.requirements):
                lines.append(f"Requires-Dist: {needed.name}{needed.specifier}")
            record.mkdir(parents=True)
            (record / "METADATA").write_text("\n".join(lines) + "\n", encoding="utf-8")
        return folder

    def solve(
        self, installed: Installed, wanted: Sequence[str], limits: Iterable[str]
    ) -> Optional[Dict[str, str]]:
        """Return the versions that have to be installed to satisfy wanted, or None if none do.

        Every installed package stays, at its version if possible, and gets what it requires.
        """
        valid = Installed((n, d) for n, d in installed.items() if parse_version(d.version))
        theirs = (
            Path(path).read_text(errors="replace") for path in self._settings.constraint_files
        )
        text = self._ask(
            "install",
            *("--dry-run", "--target", str(self._described(valid))),
            *("--requirement", self._file([*wanted, *valid])),
            *("--constraint", self._file([*limits, *theirs])),
        )
        if text is None:
            return None
        added = re.findall(r"^ [+~] ([\w.-]+)==([\w.!+]+)", text, re.MULTILINE)
        return {canonical_name(name): version for name, version in added}

    def unpack(self, name: str, version: str) -> Optional[Distribution]:
        """Install one release, without its dependencies, into a folder of its own."""
        if (name, version) not in self._unpacked:
            folder = self._folder / str(next(self._numbers)) / "site-packages"
            self._ask("install", "--no-deps", "--target", str(folder), f"{name}=={version}")
            found = next(packages_in(str(folder), (p.name for p in folder.glob("*"))), None)
            self._unpacked[name, version] = (
                Distribution(found, self._interpreter) if found else None
            )
        return self._unpacked[name, version]
