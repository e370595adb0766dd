"""Finds why PyTorch training will not start, repairs it, and proves it by training."""

from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["NotReady", "UsageError", "__version__", "check", "gate"]

if TYPE_CHECKING:
    from envdoctor.api import NotReady, UsageError, check, gate


def __getattr__(name: str) -> Any:
    # Every DataLoader worker imports the user's script again, so the import must cost nothing.
    if name in __all__:
        from envdoctor import api

        return getattr(api, name)
    raise AttributeError(f"module 'envdoctor' has no attribute {name!r}")
