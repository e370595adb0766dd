"""Finds the moment at which a job has trained: the end of its first optimizer step.

A job without an optimizer has trained once its first backward pass is over.
"""

import ast
import re
import sys
import time
import traceback
from typing import Any, Callable

from ..hooks import wrap
from ..origins import is_installed, is_own
from .own_code import own_syntax

# Names in the job's code which suggest that it, or a library that it calls, makes an optimizer.
OPTIMIZER_NAME = re.compile(r"(?i)optim|adam|sgd|trainer|learner|^fit$")
# A job that names an optimizer, but does not make one in so many passes, has none.
MOST_PASSES_WITHOUT_OPTIMIZER = 100
# An optimizer that keeps stepping without gradients needs none. One such step is only a warm-up.
STEPS_WITHOUT_GRADIENTS = 3
OUR_PACKAGE = __name__.partition(".")[0]


def _may_lead_to_optimizer(node: ast.AST) -> bool:
    """Return whether a node names an optimizer, or imports code that has not been seen yet."""
    if isinstance(node, ast.Import):
        return any(alias.name not in sys.modules for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        return not any(("." + name).endswith("." + (node.module or "")) for name in sys.modules)
    if isinstance(node, ast.Attribute):
        return node.attr == "step" or bool(OPTIMIZER_NAME.search(node.attr))
    return isinstance(node, ast.Name) and bool(OPTIMIZER_NAME.search(node.id))


def _compiling() -> bool:
    """Return whether torch.compile is tracing, which differentiates tensors that hold no data."""
    frames = traceback.walk_stack(sys._getframe())
    return any(f.f_globals.get("__name__") == "torch._dynamo.output_graph" for f, _ in frames)


def _called_by_library() -> bool:
    """Return whether a library other than torch made this pass, as a batch size search does."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_own(frame.f_code.co_filename):
            break
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if is_installed(frame.f_code.co_filename) and package not in ("torch", OUR_PACKAGE):
            return True
    return False


def _has_gradients(optimizer: Any) -> bool:
    groups = getattr(optimizer, "param_groups", ())
    return any(getattr(p, "grad", None) is not None for group in groups for p in group["params"])


def _wait_for_gpu() -> None:
    """Raise the error of any kernel that has failed. The GPU reports those late."""
    cuda = getattr(sys.modules["torch"], "cuda", None)
    # Before torch 1.4 there was only the private flag.
    if cuda and (cuda.is_initialized() if hasattr(cuda, "is_initialized") else cuda._initialized):
        cuda.synchronize()


class FirstStep:
    """Watches torch. It calls progress(stage) on the way, and finish(stage) at the end."""

    def __init__(
        self,
        progress: Callable[[str], None],
        finish: Callable[[str], None],
        counts: Callable[[], bool],
        patience: float,
    ) -> None:
        self._progress, self._finish, self._counts = progress, finish, counts
        self._patience = patience
        self._has_optimizer = False
        self._passes = self._steps = self._open_passes = self._open_steps = 0
        self._first_pass_at = 0.0

    def watch_autograd(self, module: Any) -> None:
        for name in ("backward", "grad"):
            wrap(module, name)(self._backward)

    def watch_optimizers(self, module: Any) -> None:
        # accelerate and Lightning wrap an optimizer without calling __init__. Their step() may
        # only accumulate gradients, so it is right that the one inside is watched, and not theirs.
        for name in ("__init__", "__setstate__"):
            if hasattr(module.Optimizer, name):
                wrap(module.Optimizer, name)(self._made)

    def _made(self, real: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        real(optimizer, *args, **kwargs)
        kind = type(optimizer)
        if "envdoctor_watched" not in vars(kind):
            kind.envdoctor_watched = True
            wrap(kind, "step")(self._step)
        if not self._has_optimizer and self._counts():
            self._has_optimizer = True
            self._progress("optimizer")

    def _step(self, real: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._open_steps += 1
        try:
            result = real(optimizer, *args, **kwargs)
        finally:
            self._open_steps -= 1
        if not self._open_steps and self._counts():
            self._steps += 1
            if self._passes or _has_gradients(optimizer) or self._steps >= STEPS_WITHOUT_GRADIENTS:
                _wait_for_gpu()
                self._finish("step")
        return result

    def _backward(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        self._open_passes += 1  # checkpointing runs one pass inside another
        try:
            result = real(*args, **kwargs)
        finally:
            self._open_passes -= 1
        if self._open_passes or not self._counts() or _compiling():
            return result
        self._passes += 1
        if self._passes == 1:
            _wait_for_gpu()
            self._first_pass_at = time.monotonic()
            self._progress("backward")
        if not self._has_optimizer and not self._optimizer_may_follow():
            self._finish("backward")
        return result

    def _optimizer_may_follow(self) -> bool:
        if self._passes == 1:
            return _called_by_library() or any(map(_may_lead_to_optimizer, own_syntax()))
        waited = time.monotonic() - self._first_pass_at
        return self._passes < MOST_PASSES_WITHOUT_OPTIMIZER or waited < self._patience
