"""Looks through the project for a module that Python does not find."""

import os
import re
from pathlib import Path
from typing import Optional, Sequence

from envdoctor.job.analysis.imports.search_path import Listings
from envdoctor.knowledge.distributions import not_on_an_index, providers_of
from envdoctor.model.imports import AbsentPart, JobImport, JobImports, OwnModule, OwnModuleKind
from envdoctor.model.job import Launch
from envdoctor.model.package_faults import FaultKind, PackageFault
from envdoctor.model.python import Interpreter, canonical_name
from envdoctor.model.settings import Target
from envdoctor.packages.job_path import is_below, project_folders, search_path
from envdoctor.packages.project_layout import (
    compiles,
    empty_submodules,
    folders_below,
    installable,
    source_text,
)


def _defines(text: str, name: str) -> bool:
    """Return whether a module's source has the name, or may get it from its own package."""
    written = rf"^(def |class )?{re.escape(name)}\b|^from \.[\w.]* import \*"
    relative = re.search(r"^from \.", text, re.MULTILINE) and name in text
    return bool(relative or re.search(written, text, re.MULTILINE))


def _unwritten(module: str, package: str) -> Optional[OwnModule]:
    """Return the setup.py that writes a module of its package, as many do with version.py."""
    project = installable(os.path.dirname(package))
    setup = os.path.join(project or os.devnull, "setup.py")
    text, name = source_text(setup), re.escape(module.rpartition(".")[2])
    writes = re.search(rf"""["'/]{name}\.py["']""", text) and re.search(r"\.write(_text)?\(", text)
    return OwnModule(OwnModuleKind.NOT_BUILT, module, setup, str(project)) if writes else None


class ProjectSearch:
    """Says why a module of the project is not found, and tells it from a library's."""

    def __init__(
        self, launch: Launch, target: Target, interpreter: Interpreter, job: JobImports
    ) -> None:
        self._launch, self._cwd, self._job, self._listings = launch, target.cwd, job, Listings()
        on_path = [f.path for f in search_path(launch, target, interpreter).folders if f.own]
        added = (folder for statement in job.imports for folder in statement.folders)
        self._on_path = list(dict.fromkeys((*on_path, *added)))
        self._folders = folders_below([target.cwd, *project_folders(launch, target)])
        self._empty = list(empty_submodules(self._folders))

    def _submodule_around(self, module: str, path: str) -> Optional[OwnModule]:
        for repository, folder in self._empty:
            if is_below(path, [os.path.realpath(folder)]):
                return OwnModule(OwnModuleKind.SUBMODULE, module, folder, repository)
        return None

    def _submodule_named(self, module: str, of_library: bool) -> Optional[OwnModule]:
        """Return the empty submodule that has the module's name, or that is on the job's path."""
        name = canonical_name(module.partition(".")[0])
        for repository, folder in self._empty:
            called = canonical_name(os.path.basename(folder))
            if called == name or (not of_library and name in called.split("-")):
                return OwnModule(OwnModuleKind.SUBMODULE, module, folder, repository)
        around = (self._submodule_around(module, folder) for folder in self._on_path)
        return None if of_library else next(filter(None, around), None)

    def _unbuilt(self, module: str, *names: str) -> Optional[OwnModule]:
        """Return the setup.py that gives one of these names to an extension."""
        named = "|".join(map(re.escape, names))
        extension = re.compile(rf"""(?i)(ext\w{{0,20}}\(|name ?=)\s{{0,99}}["']({named})["'.]""")
        for folder in self._folders:
            if extension.search(compiles(folder) or ""):
                setup = os.path.join(folder, "setup.py")
                return OwnModule(OwnModuleKind.NOT_BUILT, module, setup, folder)
        return None

    def _relative(self, part: AbsentPart) -> OwnModule:
        """Work out the name under which the script would be a part of its package."""
        dots = len(part.module) - len(part.module.lstrip("."))
        folder, parts = os.path.dirname(part.package), [Path(part.package).stem]
        while len(parts) <= dots or self._listings.module_in(folder, "__init__"):
            folder, name = os.path.split(folder)
            parts.insert(0, name)
            if not name:
                break
        run_as = ".".join(parts) if all(name.isidentifier() for name in parts) else None
        kind = OwnModuleKind.RELATIVE
        return OwnModule(kind, part.module, part.package, folder, part.location, run_as=run_as)

    def for_part(self, part: AbsentPart) -> OwnModule:
        """Explain why one of the project's packages lacks a module."""
        if part.module.startswith("."):
            return self._relative(part)
        is_init = os.path.basename(part.package).startswith("__init__.")
        package, last = part.package, part.module.rpartition(".")[2]
        package = os.path.dirname(package) if is_init else package
        unbuilt = self._unbuilt(part.module, part.module, last) or _unwritten(part.module, package)
        own = (
            self._submodule_around(part.module, os.path.join(package, last))
            or (unbuilt and unbuilt.replace(is_built_in_place=True))
            or OwnModule(OwnModuleKind.PART_MISSING, part.module, package, os.path.dirname(package))
        )
        return own.replace(location=part.location)

    def _holds(self, folder: str, parts: Sequence[str]) -> bool:
        """Return whether a dotted name can be imported from the folder."""
        for part in parts[:-1]:
            folder = self._listings.folder_in(folder, part) or os.devnull
        inner = self._listings.folder_in(folder, parts[-1])
        has_code = inner and self._listings.has_modules(inner)
        return bool(has_code or self._listings.module_in(folder, parts[-1]))

    def _supplies(self, folder: str, statement: JobImport, of_library: bool) -> bool:
        """Return whether the statement would work with the folder on sys.path.

        Projects often have a file such as loggers/wandb.py, which is not that library. So a module
        with a library's name must show that it is what the statement wants.
        """
        parts = statement.module.split(".")
        if not self._holds(folder, parts):
            return False
        file = self._listings.module_in(os.path.join(folder, *parts[:-1]), parts[-1])
        text = source_text(file) if file else ""
        names = [name for name in statement.names if name != "*"]
        has_names = all(self._holds(folder, [*parts, n]) or _defines(text, n) for n in names)
        if not of_library:
            return bool(file) or has_names
        is_package = bool(self._listings.module_in(os.path.join(folder, parts[0]), "__init__"))
        if self._listings.module_in(folder, "__init__"):
            return False
        shown = has_names and (len(parts) > 1 or names)
        return bool(shown or (is_package and installable(folder)))

    def _run_as(self, folder: str) -> Optional[str]:
        if not self._launch.script or not os.path.samefile(folder, self._cwd):
            return None
        script = os.path.relpath(os.path.join(self._cwd, self._launch.script), self._cwd)
        parts = os.path.splitext(script)[0].split(os.sep)
        return ".".join(parts) if all(part.isidentifier() for part in parts) else None

    def _off_path(self, statement: JobImport, of_library: bool) -> Optional[OwnModule]:
        top, above = statement.top_module, os.path.dirname(self._cwd)
        # The folder above is searched only for the folder that the job is started in, or for a
        # neighbour that is not named like a library.
        outside = [above] if os.path.basename(self._cwd) == top or not of_library else []
        for folder in (*self._folders, *outside):
            if folder in self._on_path or not self._supplies(folder, statement, of_library):
                continue
            project = installable(folder)
            if project and compiles(project) and not is_below(self._cwd, [project]):
                setup = os.path.join(project, "setup.py")
                return OwnModule(OwnModuleKind.NOT_BUILT, statement.module, setup, project)
            path = self._listings.folder_in(folder, top) or self._listings.module_in(folder, top)
            kind, run_as = OwnModuleKind.OFF_PATH, self._run_as(folder)
            return OwnModule(kind, statement.module, str(path), folder, None, project, run_as)
        return None

    def _on_the_path(self, statement: JobImport, installed: bool) -> Optional[OwnModule]:
        """Explain a failure although a folder on the job's path has the module's first name."""
        parts = statement.module.split(".")
        for folder in self._on_path:
            inner = self._listings.folder_in(folder, parts[0])
            regular = self._listings.module_in(folder, parts[0])
            wanted = [parts] if len(parts) > 1 else [[*parts, name] for name in statement.names]
            if installed and inner and not regular and any(self._holds(folder, w) for w in wanted):
                return OwnModule(OwnModuleKind.HIDDEN, statement.module, inner, folder)
            has_code = regular or (inner and self._listings.has_modules(inner))
            if not installed and has_code and wanted:
                missing = ".".join(wanted[0][:2]) if not regular else statement.module
                place = os.path.join(folder, *missing.split(".")[:-1])
                package = place if os.path.isdir(place) else regular or inner
                return self.for_part(AbsentPart(missing, statement.location, str(package)))
        return None

    def _part_of_a_package(self, fault: PackageFault) -> Optional[OwnModule]:
        """Python names a.b as missing only if it has found a, so no library can supply that."""
        *outer, _ = fault.what.split(".")
        if not outer or fault.kind != FaultKind.MODULE:
            return None
        for folder in self._on_path:
            if self._listings.module_in(os.path.join(folder, outer[0]), "__init__"):
                package = os.path.join(folder, *outer)
                return self.for_part(AbsentPart(fault.what, fault.location, package))
        return None

    def for_fault(self, fault: PackageFault) -> Optional[OwnModule]:
        """Return the project's module that is behind a fault of the job's own code, if any."""
        module = fault.what if fault.kind == FaultKind.MODULE else fault.owner
        top = module.partition(".")[0]
        alike = (s for s in self._job.imports if s.top_module == top)
        statement = next(
            (s for s in alike if s.location == fault.location), JobImport(module, fault.location)
        )
        if fault.lacker or fault.kind == FaultKind.NAME:
            own = self._on_the_path(statement, installed=True) if fault.lacker else None
        else:
            of_library = bool(
                fault.supplier or providers_of(statement.module) or not_on_an_index(module)
            )
            own = (
                self._part_of_a_package(fault)
                or self._submodule_named(statement.module, of_library)
                or self._off_path(statement, of_library)
                or self._unbuilt(statement.module, top)
                or (None if of_library else self._on_the_path(statement, installed=False))
            )
        return own and own.replace(location=fault.location)
