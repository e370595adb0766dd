"""Tells the job's own code from its libraries."""

import os
import re
import sys
import traceback
from types import TracebackType
from typing import List, Optional, Tuple

Place = Optional[Tuple[str, int]]
_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_STDLIB = os.path.dirname(os.__file__)


def is_own(filename: Optional[str]) -> bool:
    if not filename or filename.startswith("<") or re.search(r"(site|dist)-packages", filename):
        return False
    return not os.path.abspath(filename).startswith((_OURS + os.sep, _STDLIB + os.sep))


def own_frames(trace: Optional[TracebackType] = None) -> List[Tuple[str, int]]:
    """Of a traceback, or of the present stack. Outermost first."""
    walked = (
        traceback.walk_tb(trace) if trace else reversed(list(traceback.walk_stack(sys._getframe())))
    )
    places = ((frame.f_code.co_filename, line) for frame, line in walked)
    return [(os.path.abspath(name), line) for name, line in places if is_own(name)]


def innermost(trace: Optional[TracebackType] = None) -> Place:
    frames = own_frames(trace)
    return frames[-1] if frames else None


def file_of(cls: type) -> Optional[str]:
    name = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return os.path.abspath(name) if name and is_own(name) else None
