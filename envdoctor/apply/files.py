"""The steps that edit a file and make a link."""

import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, List, Optional, Tuple

from envdoctor.apply import atomic
from envdoctor.apply.base import Change, Trace, TraceKind, Workplace
from envdoctor.apply.logins import can_mask, logins_in, masked, unmasked
from envdoctor.apply.running import require_root, run, with_root
from envdoctor.formats.sharing import shared_diff
from envdoctor.formats.text import shown_path, unified_diff
from envdoctor.model.errors import StepFailed
from envdoctor.model.plans import Preview
from envdoctor.model.record import Record


class Entry(Record):
    """What is at a path: a file, a link, or nothing if both fields are None."""

    content: Optional[bytes] = None
    link: Optional[str] = None

    @classmethod
    def at(cls, path: str) -> "Entry":
        if os.path.islink(path):
            return cls(link=os.readlink(path))
        return cls(Path(path).read_bytes()) if os.path.exists(path) else cls()


@dataclass
class FileTrace(Trace):
    kind: ClassVar[TraceKind] = TraceKind.FILE
    path: str
    before: Entry
    after: Entry
    as_root: bool = False
    new_folders: List[str] = field(default_factory=list)
    logins_masked: bool = False  # whether the logins in before and after are masked

    def touches(self) -> Tuple[str, ...]:
        return (self.path,)

    def describe(self) -> str:
        return f"{'Remove' if self.before == Entry() else 'Restore'} {self.path}"

    def put(self, entry: Entry, place: Workplace) -> None:
        """Write the entry to the path, through sudo if that needs root."""
        helper = [sys.executable, "-I", "-S", "-B", atomic.__file__]
        argv = with_root(helper, place) if self.as_root else helper
        if argv == helper:
            atomic.put(self.path, entry.content, entry.link, self.new_folders)
            return
        content = None if entry.content is None else entry.content.hex()
        run(
            argv,
            place,
            stdin=json.dumps([self.path, content, entry.link, self.new_folders]).encode(),
        )

    def _with_logins(self, now: Entry) -> Tuple[Entry, Entry]:
        """Return before and after, with masked logins filled in from the file as it is now."""
        before, after = self.before.content, self.after.content
        if self.logins_masked and before and after:
            logins = logins_in(now.content or b"")
            return Entry(unmasked(before, logins)), Entry(unmasked(after, logins))
        return self.before, self.after

    def revert(self, place: Workplace, finished: bool) -> None:
        now = Entry.at(self.path)
        before, after = self._with_logins(now)
        if now not in (before, after):
            message = f"{self.path} has changed since the fix, so it was left as it is"
            if self.before.content is not None:
                copy = place.folder / os.path.basename(self.path)
                copy.write_bytes(self.before.content)
                message += f". A copy from before the fix is in {copy}"
            raise StepFailed(message)
        leftovers = (atomic.temporary_name(self.path), *self.new_folders)
        if now != before or any(map(os.path.lexists, leftovers)):
            self.put(before, place)


def require_writable(path: str) -> None:
    """Refuse a read-only file. Root could write to it, but it is read-only on purpose."""
    if os.path.exists(path) and not (os.stat(path).st_mode & 0o222 and os.access(path, os.W_OK)):
        raise StepFailed(f"{path} is read-only")


class _FileChange(Change):
    path: str

    def touches(self) -> Tuple[str, ...]:
        return (os.path.realpath(self.path),)

    def _trace(self, path: str, before: Entry, after: Entry, as_root: bool) -> FileTrace:
        missing = [str(folder) for folder in reversed(Path(path).parents) if not folder.exists()]
        old, new = before.content or b"", after.content or b""
        if can_mask(old, new):
            return FileTrace(path, Entry(masked(old)), Entry(masked(new)), as_root, [], True)
        return FileTrace(path, before, after, as_root, missing)


class EditFile(_FileChange):
    """Replace a file's bytes. With before=None, create it."""

    before: Optional[bytes]
    after: bytes
    as_root: bool = False
    about: str = ""  # it is shown in place of a diff that would tell the user nothing

    def preview(self) -> Preview:
        if self.about:
            return Preview("edit-file", self.about)
        shown = shown_path(self.path)
        description = f"{'Create' if self.before is None else 'Edit'} {shown}"
        diff = unified_diff(shown, self.before or b"", self.after)
        return Preview("edit-file", description + (", as root" if self.as_root else ""), diff)

    def shared_preview(self) -> Preview:
        if self.about:
            return self.preview()
        diff = shared_diff(shown_path(self.path), self.before or b"", self.after)
        return self.preview().replace(diff=diff)

    def prepare(self, place: Workplace) -> Trace:
        if self.as_root:
            require_root(place)
        path = os.path.realpath(self.path)  # a linked dotfile stays a link
        if Entry.at(path) != Entry(self.before):
            raise StepFailed(
                f"{self.path} has changed since the plan was made. Run the same command again "
                "to get a new plan"
            )
        if not self.as_root:
            require_writable(path)
        return self._trace(path, Entry(self.before), Entry(self.after), self.as_root)

    def perform(self, trace: Trace, place: Workplace) -> None:
        assert isinstance(trace, FileTrace)
        trace.put(Entry(self.after), place)


class MakeLink(_FileChange):
    """Make a symbolic link where there is nothing, or only a broken link."""

    target: str
    as_root: bool = False

    def preview(self) -> Preview:
        description = f"Link {self.path} -> {self.target}"
        return Preview("make-link", description + (", as root" if self.as_root else ""))

    def prepare(self, place: Workplace) -> Trace:
        if self.as_root:
            require_root(place)
        before, after = Entry.at(self.path), Entry(link=self.target)
        if os.path.exists(self.path) and before != after:
            raise StepFailed(f"{self.path} already exists, and was left as it is")
        return self._trace(os.path.abspath(self.path), before, after, self.as_root)

    def perform(self, trace: Trace, place: Workplace) -> None:
        assert isinstance(trace, FileTrace)
        trace.put(trace.after, place)
