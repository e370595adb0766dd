"""Runs the programs that change the machine."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from typing import List, Mapping, Optional, Sequence

from envdoctor.apply.base import Workplace
from envdoctor.model.errors import StepFailed
from envdoctor.model.shell import hide_credentials

MARKER = "ENVDOCTOR_STEP"


def with_root(argv: Sequence[str], place: Workplace) -> List[str]:
    if sys.platform == "win32" or os.geteuid() == 0:
        return list(argv)
    if sys.stdin and sys.stdin.isatty():
        place.progress("")  # clears the status line for sudo's prompt
        return ["sudo", "--", *argv]
    return ["sudo", "-n", "--", *argv]


def _lines(output: bytes) -> List[str]:
    lines = hide_credentials(output.decode(errors="replace")).splitlines()
    return [line.strip() for line in lines if line.strip()]


def run(
    argv: Sequence[str],
    place: Workplace,
    *,
    env: Optional[Mapping[str, str]] = None,
    stdin: bytes = b"",
    follow: bool = False,
) -> bytes:
    """Run a program to its end and return its standard output. follow shows its latest line."""
    marked = {**(os.environ if env is None else env), MARKER: str(place.folder)}
    with contextlib.ExitStack() as stack:
        given, out, err = (stack.enter_context(tempfile.TemporaryFile("a+b")) for _ in range(3))
        given.write(stdin)
        given.seek(0)
        try:
            process = subprocess.Popen(
                argv,
                stdin=given,
                stdout=out,
                stderr=out if follow else err,
                env=marked,
                cwd=place.folder,
            )
        except OSError as error:
            raise StepFailed(f"{argv[0]} could not be run: {error.strerror}") from error
        try:
            while process.poll() is None:
                time.sleep(0.05)
                out.seek(max(0, os.fstat(out.fileno()).st_size - 400))
                for line in _lines(out.read())[-1:] if follow else ():
                    place.progress(line)
        finally:
            if process.poll() is None:
                process.terminate()
                process.wait()
        out.seek(0)
        err.seek(0)
        output = out.read()
        if process.returncode:
            lines = _lines(output + err.read())
            errors = [line for line in lines if line.lower().startswith(("error", "×", "critical"))]
            said = " ".join(errors[:2] or lines[-3:])[:600] or "it printed nothing"
            name = "pip" if "pip" in argv[1:3] and "-m" in argv else os.path.basename(argv[0])
            raise StepFailed(f"{name} exited with status {process.returncode}: {said}")
        return output


def wait_for_leftovers(place: Workplace) -> None:
    """An installer outlives a killed envdoctor, and undo must not work beside it."""
    import psutil

    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(MARKER) == str(place.folder):
                place.progress(f"waiting for the interrupted installer, process {process.pid}")
                while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.1)
