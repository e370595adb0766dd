"""Finds the declared facts, checks and fixes."""

import functools
import importlib
import importlib.metadata
import pkgutil
import sys
from dataclasses import dataclass, field
from types import ModuleType
from typing import Dict, Iterable, Iterator, List

from envdoctor import probes
from envdoctor.model.declarations import Check, Fix, Provider

GROUP = "envdoctor.plugins"


@dataclass
class Plugins:
    providers: List[Provider] = field(default_factory=list)
    checks: List[Check] = field(default_factory=list)
    fixes: List[Fix] = field(default_factory=list)
    broken: Dict[str, str] = field(default_factory=dict)

    def add(self, root: ModuleType) -> None:
        for module in _modules(root):
            for value in list(vars(module).values()):
                if isinstance(value, Provider) and value not in self.providers:
                    self.providers.append(value)
                elif isinstance(value, Check) and value not in self.checks:
                    self.checks.append(value)
                elif isinstance(value, Fix) and value not in self.fixes:
                    self.fixes.append(value)


def _modules(root: ModuleType) -> Iterator[ModuleType]:
    yield root
    for found in pkgutil.iter_modules(getattr(root, "__path__", [])):
        if not found.name.startswith("_"):
            yield importlib.import_module(f"{root.__name__}.{found.name}")


def _entry_points() -> Iterable[importlib.metadata.EntryPoint]:
    if sys.version_info >= (3, 10):
        return importlib.metadata.entry_points(group=GROUP)
    return importlib.metadata.entry_points().get(GROUP, ())


@functools.lru_cache(maxsize=None)
def load_plugins() -> Plugins:
    plugins = Plugins()
    plugins.add(probes)
    for entry in sorted(_entry_points(), key=lambda entry: entry.name):
        try:
            plugins.add(entry.load())
        except (Exception, SystemExit) as error:
            plugins.broken[entry.name] = f"the plug-in {entry.value} does not load: {error!r}"
    if not plugins.checks and not plugins.broken:
        plugins.broken["checks"] = "no checks are installed: install envdoctor with pip"
    return plugins
