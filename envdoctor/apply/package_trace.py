"""Puts packages back from their own kept files, so that undo needs no index and no installer."""

import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Dict, Iterator, List, Optional, Set

from envdoctor.apply.atomic import put
from envdoctor.apply.base import Trace, Workplace
from envdoctor.apply.package_files import duplicate, files_of, inventory, remove, restore, walk
from envdoctor.apply.running import wait_for_leftovers
from envdoctor.model.errors import StepFailed

CONDA_HISTORY = "conda-meta/history"
# What a torch install brings, and the ~orch folders in which pip parks what it is replacing.
TORCH_FAMILY = re.compile(r"torch|nvidia|cuda|cudnn|nccl|triton|lib(cu|nv)[\w.-]*$|^~")


@dataclass
class PackagesTrace(Trace):
    kind: ClassVar[str] = "packages"
    folder: str
    conda: bool
    requested: List[str]  # names
    before: Dict[str, str]  # record -> name, for the whole environment
    at_risk: List[str]  # names of the packages that the installer may change or add
    kept: Dict[str, List[str]] = field(default_factory=dict)  # record -> files
    existing: List[str] = field(default_factory=list)  # for telling what a cut-off install left
    added: Optional[Dict[str, str]] = None  # None until the installer has ended
    added_files: Dict[str, List[str]] = field(default_factory=dict)
    history_size: int = 0  # of conda's history before the step
    history_added: Optional[bytes] = None

    def _history(self) -> bytes:
        path = Path(self.folder, CONDA_HISTORY)
        return path.read_bytes() if self.conda and path.exists() else b""

    def _forget_request(self) -> None:
        """conda holds every later solve to the specs in its history."""
        history, size, added = self._history(), self.history_size, self.history_added
        ours = history[size:] if added is None else added
        if ours and history[size:].startswith(ours):
            put(
                os.path.join(self.folder, CONDA_HISTORY),
                history[:size] + history[size + len(ours) :],
            )

    def _store(self, place: Workplace, record: str) -> Path:
        return place.folder / "kept" / os.path.basename(record)

    def _labels(self, records: Dict[str, str]) -> str:
        ours = (record for record, name in records.items() if name in self.requested)
        return ", ".join(sorted(Path(record).stem.replace("-", " ", 1) for record in ours))

    def describe(self) -> str:
        old = self._labels(self.before)
        return f"Restore {old}" if old else f"Remove {', '.join(self.requested)}"

    def _in_reach(self) -> Iterator[str]:
        """The files in places where this install may write."""
        tops = {name.split(os.sep)[0] for files in self.kept.values() for name in files}
        tops = set() if self.conda else tops - {"__pycache__"}
        return (
            n for n in walk(self.folder) if TORCH_FAMILY.search(n) or n.split(os.sep)[0] in tops
        )

    def keep(self, place: Workplace) -> None:
        for record, name in self.before.items():
            if name in self.at_risk:
                self.kept[record], store = files_of(self.folder, record), self._store(place, record)
                store.mkdir(parents=True)
                for number, file in enumerate(self.kept[record]):
                    duplicate(os.path.join(self.folder, file), str(store / str(number)))
        self.existing, self.history_size = list(self._in_reach()), len(self._history())

    def settle(self) -> None:
        """Note what the installer did, and stop keeping what it left alone."""
        now = inventory(self.folder, self.conda)
        self.added = {record: name for record, name in now.items() if record not in self.before}
        self.added_files = {record: files_of(self.folder, record) for record in self.added}
        written = {file for files in self.added_files.values() for file in files}
        self.kept = {r: f for r, f in self.kept.items() if r not in now or written.intersection(f)}
        self.existing, self.history_added = [], self._history()[self.history_size :]

    def tidy(self, place: Workplace) -> None:
        needed = {self._store(place, record) for record in self.kept}
        for store in set((place.folder / "kept").glob("*")) - needed:
            shutil.rmtree(store, ignore_errors=True)

    def loss(self, place: Workplace) -> Optional[str]:
        for record, files in self.kept.items():
            store = self._store(place, record)
            if not all(os.path.lexists(store / str(number)) for number in range(len(files))):
                return f"{Path(record).stem} cannot be had again: its copy in {store} is gone"
        return None

    def _cut_off_install(self, now: Dict[str, str]) -> Set[str]:
        """The files that an installer wrote before it failed or was killed."""
        new = {record: name for record, name in now.items() if record not in self.before}
        ours = {r for r, name in new.items() if name in self.at_risk or TORCH_FAMILY.match(name)}
        owned = {file for record in now.keys() - ours for file in files_of(self.folder, record)}
        written = {file for record in ours for file in (record, *files_of(self.folder, record))}
        return (written | (set(self._in_reach()) - set(self.existing))) - owned

    def revert(self, place: Workplace, finished: bool) -> None:
        if not os.path.isdir(self.folder) and self.before:
            raise StepFailed(f"{self.folder} no longer exists")
        if not finished:
            wait_for_leftovers(place)
        now = inventory(self.folder, self.conda)
        changed_since: Set[str] = set()
        if self.added is None:
            doomed = self._cut_off_install(now)
        else:
            later = {
                r: name for r, name in now.items() if r not in self.before and r not in self.added
            }
            changed_since = set(later.values())
            if changed_since.intersection(self.requested):
                raise StepFailed(f"{self._labels(later)} was installed since the fix, and was left")
            going = (record for record, name in self.added.items() if name not in changed_since)
            doomed = {file for record in going for file in self.added_files[record]}
        place.progress(self.describe())
        remove(self.folder, doomed)
        self._forget_request()
        for record, files in self.kept.items():
            if self.before[record] not in changed_since:
                for number, file in enumerate(files):
                    kept = self._store(place, record) / str(number)
                    restore(str(kept), os.path.normpath(os.path.join(self.folder, file)))
