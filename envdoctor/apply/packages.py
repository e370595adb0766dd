"""The step that changes packages, through the environment's own installer."""

import json
import os
import re
from dataclasses import dataclass
from typing import Dict, List, Optional, Tuple

from envdoctor.apply.base import Change, Trace, Workplace
from envdoctor.apply.package_files import inventory
from envdoctor.apply.package_trace import PackagesTrace
from envdoctor.apply.running import run
from envdoctor.model.errors import StepFailed
from envdoctor.model.plans import Preview
from envdoctor.model.python import Installer, packages_in
from envdoctor.model.shell import Shell

# pip and uv may move these to suit torch. Every other installed package is pinned where it is.
TORCH_NEEDS = re.compile(
    r"(nvidia|cuda)-.*|(pytorch-)?triton|filelock|fsspec|jinja2|markupsafe|mpmath|networkx|numpy|"
    r"pillow|setuptools|sympy|typing-extensions"
)
ELSEWHERE = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_USER", "UV_TORCH_BACKEND")
PINS = "pins.txt"


@dataclass(frozen=True)
class ChangePackages(Change):
    """Install requirements, or with conda remove them. Whatever is replaced is kept for undo."""

    installer: Installer
    requirements: Tuple[str, ...]
    options: Tuple[str, ...] = ()
    download_bytes: Optional[int] = None
    remove: bool = False
    shell: Shell = Shell()

    def _argv(self) -> List[str]:
        argv = [*self.installer.command, *self.options, *self.requirements]
        return [argv[0], "remove", "--force", *argv[2:]] if self.remove else argv

    def _names(self) -> List[str]:
        names = (re.split(r"[^\w.-]", requirement)[0] for requirement in self.requirements)
        return [re.sub(r"[_.]+", "-", name).lower() for name in names]

    def preview(self) -> Preview:
        verb = "Remove" if self.remove else "Install"
        description = f"{verb} {', '.join(self.requirements)} with {self.installer.kind}"
        command = self.shell.command(self._argv())
        return Preview("change-packages", description, None, command, self.download_bytes)

    def touches(self) -> Tuple[str, ...]:
        return (self.installer.folder,)

    def _conda_would_change(self, place: Workplace) -> List[str]:
        if self.remove:
            return []
        place.progress("asking conda what it would change")
        output = run([*self._argv(), "--yes", "--dry-run", "--json"], place)
        try:
            actions = json.loads(output).get("actions", {})
            return [row["name"] for key in ("LINK", "UNLINK") for row in actions.get(key, ())]
        except (ValueError, AttributeError, KeyError, TypeError) as error:
            raise StepFailed("conda did not say what it would change") from error

    def prepare(self, place: Workplace) -> Trace:
        folder, conda = self.installer.folder, self.installer.kind == "conda"
        if self.installer.obstacle:
            raise StepFailed(self.installer.obstacle)
        if not all(re.match(r"[A-Za-z0-9]", requirement) for requirement in self.requirements):
            raise StepFailed("a requirement must start with a package's name")
        before = inventory(folder, conda)
        others = (
            self._conda_would_change(place)
            if conda
            else filter(TORCH_NEEDS.fullmatch, before.values())
        )
        trace = PackagesTrace(
            folder, conda, self._names(), before, sorted({*self._names(), *others})
        )
        place.progress("keeping the present packages for undo")
        trace.keep(place)
        return trace

    def perform(self, trace: Trace, place: Workplace) -> None:
        assert isinstance(trace, PackagesTrace)
        env = {name: value for name, value in os.environ.items() if name not in ELSEWHERE}
        if trace.conda:
            extra = ["--yes"]
        else:
            (place.folder / PINS).write_text(_pins(trace))
            extra = ["--constraint", PINS]
        run([*self._argv(), *extra], place, env=env, follow=True)
        trace.settle()


def _pins(trace: PackagesTrace) -> str:
    from packaging.version import VERSION_PATTERN

    pins: Dict[str, str] = {}
    for package in packages_in("", trace.before):
        valid = re.fullmatch(VERSION_PATTERN, package.version, re.VERBOSE | re.IGNORECASE)
        if valid and package.name not in trace.at_risk:
            pins[package.name] = f"{package.name}=={package.version}\n"
    return "".join(pins.values())
