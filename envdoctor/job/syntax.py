"""Looks for syntax errors in the parts of a project that the reading did not need to parse."""

import contextlib
import os
import subprocess
import sys
from typing import List, Optional

# symtable runs the parser and builds no tree. Each file's name is one line of hexadecimal.
CHECK = """
import os, symtable, sys
for line in sys.stdin:
    path = os.fsdecode(bytes.fromhex(line))
    try:
        symtable.symtable(open(path, "rb").read(), "job", "exec")
    except Exception:
        print(line.strip(), flush=True)
        break
"""


class SyntaxCheck:
    """It takes as long as all the rest of the reading, so it runs beside it in a child process."""

    def __init__(self) -> None:
        self._paths: List[str] = []
        self._child: Optional[subprocess.Popen[bytes]] = None

    def add(self, path: str) -> None:
        self._paths.append(path)
        if not self._child:
            argv, pipe = [sys.executable, "-I", "-S", "-W", "ignore", "-c", CHECK], subprocess.PIPE
            self._child = subprocess.Popen(
                argv, 0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
            )
        with contextlib.suppress(OSError):  # it stops at the first error
            self._child.stdin.write(os.fsencode(path).hex().encode() + b"\n")  # type: ignore[union-attr]

    def suspects(self) -> List[str]:
        """The file that failed, or every file if the child did."""
        if not self._child:
            return []
        output = self._child.communicate()[0].decode()
        return (
            self._paths
            if self._child.returncode
            else [os.fsdecode(bytes.fromhex(line)) for line in output.split()]
        )
