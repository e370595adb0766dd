"""Tables of torch builds, drivers and GPUs. An installed wheel and the driver outrank them."""

import functools
import json
from pathlib import Path
from typing import Any, Dict, List


@functools.lru_cache(maxsize=None)
def table(file: str, name: str) -> List[Dict[str, Any]]:
    rows: List[Dict[str, Any]] = json.loads(Path(__file__).with_name(file).read_bytes())[name]
    return rows
