"""The step that changes packages, through the environment's own installer."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Dict, List, Optional, Tuple

from envdoctor.apply.base import Change, Trace, Workplace
from envdoctor.apply.nvidia_wheels import Site, clear_old_libraries, rivals_of
from envdoctor.apply.package_files import inventory
from envdoctor.apply.package_trace import PackagesTrace
from envdoctor.apply.requirements import exact_version, name_of, names_a_package, pin
from envdoctor.apply.running import run
from envdoctor.model.errors import StepFailed
from envdoctor.model.plans import Preview
from envdoctor.model.python import Installer, InstallerKind, packages_in
from envdoctor.model.shell import Shell

# pip and uv may change these to suit torch. Every other installed package keeps its version.
TORCH_NEEDS = re.compile(
    r"(nvidia|cuda)-.*|(pytorch-)?triton|filelock|fsspec|jinja2|markupsafe|mpmath|networkx|numpy|"
    r"pillow|setuptools|sympy|typing-extensions"
)
# These would make the installer use another folder or another build than the plan says.
REDIRECTING_VARIABLES = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_USER", "UV_TORCH_BACKEND")
REMOVE = {
    InstallerKind.PIP: ("uninstall", "--yes"),
    InstallerKind.UV: ("uninstall",),
    InstallerKind.CONDA: ("remove", "--force"),
}
OPTIONS_WITH_A_SOURCE = ("--channel", "--index-url", "--extra-index-url", "--find-links")
PINS = "pins.txt"


class ChangePackages(Change):
    """Install, reinstall or remove packages. Whatever is replaced is kept for undo."""

    installer: Installer
    requirements: Tuple[str, ...]
    options: Tuple[str, ...] = ()
    download_bytes: Optional[int] = None
    remove: bool = False
    shell: Shell = Shell()
    reinstall: bool = False  # install them even if present, and without their dependencies
    overwrites: Tuple[str, ...] = ()  # other packages that have a file in common with the new ones
    variables: Tuple[Tuple[str, str], ...] = ()  # for the installer, such as a proxy
    about: str = ""  # the packages in words, for a list that is too long to show as a command
    NOT_SHOWN = ("variables",)

    def _argv(self) -> List[str]:
        command, kind = list(self.installer.command), self.installer.kind
        if self.installer.pixi_manifest:
            return self._for_pixi(self.installer.pixi_manifest)
        if not self.remove:
            again = ("--force-reinstall", "--no-deps") if self.reinstall else ()
            return [*command, *again, *self.options, *self.requirements]
        at = command.index("install")
        command[at : at + 1] = REMOVE[kind]
        return [*(word for word in command if word != "--user"), *self._names()]

    def _for_pixi(self, manifest: str) -> List[str]:
        """Return the command for a person to run. pixi would take back any other tool's change."""
        source = () if self.installer.kind == InstallerKind.CONDA else ("--pypi",)
        verb, wanted = ("remove", self._names()) if self.remove else ("add", self.requirements)
        return ["pixi", verb, "--manifest-path", manifest, *source, *wanted]

    def _names(self) -> List[str]:
        return [name_of(requirement) for requirement in self.requirements]

    def preview(self) -> Preview:
        verb = "Remove" if self.remove else "Reinstall" if self.reinstall else "Install"
        if self.about:
            return Preview(
                "change-packages", f"{verb} {self.about}", None, None, self.download_bytes
            )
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
            raise StepFailed("the output of conda's dry run could not be read") from error

    def _require_safe_arguments(self) -> None:
        """Refuse a value that the installer would read as an option or as a local file."""
        if not all(map(names_a_package, self.requirements)):
            raise StepFailed("a requirement must be a package's name, with an optional version")
        for option, value in zip(self.options, self.options[1:]):
            if option in OPTIONS_WITH_A_SOURCE and value.startswith("-"):
                raise StepFailed("a channel or an index must not begin with a dash")

    def prepare(self, place: Workplace) -> Trace:
        folder, conda = self.installer.folder, self.installer.kind == InstallerKind.CONDA
        if self.installer.obstacle:
            raise StepFailed(self.installer.obstacle)
        if self.installer.pixi_manifest:
            raise StepFailed("pixi manages this environment, and would take this change back")
        self._require_safe_arguments()
        names, before = self._names(), inventory(folder, conda)
        if conda:
            others = self._conda_would_change(place)
        else:
            others = [name for name in before.values() if TORCH_NEEDS.fullmatch(name)]
        trace = PackagesTrace(
            folder, conda, names, before, sorted({*names, *others, *self.overwrites})
        )
        for name, requirement in zip(names, self.requirements):
            version = exact_version(requirement)
            if version:
                trace.versions[name] = version
        place.progress("saving the current packages for undo")
        # In its copy mode, uv 0.8 and older write into another package's file of the same name.
        uv_installs = self.installer.kind == InstallerKind.UV and not self.remove
        rivals = {*rivals_of(self.requirements, before.values()), *self.overwrites}
        trace.keep(place, rivals if uv_installs else ())
        trace.keep_unlisted(place, as_copies=uv_installs)
        return trace

    def _run_installer(self, trace: PackagesTrace, place: Workplace) -> None:
        env = {
            name: value for name, value in os.environ.items() if name not in REDIRECTING_VARIABLES
        }
        env.update(self.variables)
        if trace.conda:
            extra = ["--yes"]
        elif self.remove:
            extra = []
        else:
            (place.folder / PINS).write_text(_pins(trace), encoding="utf-8")
            extra = ["--constraint", PINS]
        new_locks = [path for path in self._uv_locks() if not path.exists()]
        try:
            run([*self._argv(), *extra], place, env=env, follow=True)
        finally:
            for path in new_locks:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _uv_locks(self) -> List[Path]:
        """Return the path of the empty .lock file that uv leaves in an environment."""
        above = (
            Path(self.installer.folder).parents if self.installer.kind == InstallerKind.UV else ()
        )
        return [folder / ".lock" for folder in above if (folder / "pyvenv.cfg").exists()][:1]

    def perform(self, trace: Trace, place: Workplace) -> None:
        assert isinstance(trace, PackagesTrace)
        swaps_torch = "torch" in trace.requested and not (trace.conda or self.remove)
        old_libraries = Site(trace.folder).libraries_of(["torch"]) if swaps_torch else set()
        self._run_installer(trace, place)
        overwritten = clear_old_libraries(trace.folder, old_libraries) if swaps_torch else ()
        if overwritten:
            again = self.replace(requirements=tuple(overwritten), reinstall=True)
            again._run_installer(trace, place)
        trace.settle(place)


def _pins(trace: PackagesTrace) -> str:
    """Return a constraints file that keeps the user's other packages at their versions."""
    pins: Dict[str, str] = {}
    for package in packages_in("", trace.before):
        if package.name not in trace.at_risk and (line := pin(package.name, package.version)):
            pins[package.name] = f"{line}\n"
    return "".join(pins.values())
