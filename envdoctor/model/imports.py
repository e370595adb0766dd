"""Facts about the third-party modules that the job imports."""

from typing import Callable, Mapping, Optional, Tuple

from msgspec import field

from envdoctor.model.findings import Location
from envdoctor.model.job_errors import ErrorChain
from envdoctor.model.record import Name, Record


class JobImport(Record):
    """`import module`, or `from module import names`, in the project's own code."""

    module: str
    location: Optional[Location]  # None for the module of `python -m`
    names: Tuple[str, ...] = ()  # a dotted name is followed from attribute to attribute
    folders: Tuple[str, ...] = ()  # what the job has added to sys.path by then
    variables: Tuple[Tuple[str, str], ...] = ()  # the environment variables it has set by then
    as_main: bool = False  # `python -m module`. Its import lines are tried, and it is not run
    patched: Tuple[str, ...] = ()  # the attributes of libraries that it has assigned by then
    # The job has first made a change that a trial cannot repeat, so only absence can be judged.
    only_absence: bool = False
    # The job searches a folder that is not known, so a module that is absent here may be there.
    unknown_folders: bool = False
    # With these, the statement is no import. It calls the function whose dotted name is `module`.
    keywords: Tuple[str, ...] = ()

    @property
    def top_module(self) -> str:
        return self.module.partition(".")[0]

    @property
    def described(self) -> str:
        """The statement and its place, for use in a sentence."""
        return f"`{self}` at {self.location}" if self.location else f"`{self}`"

    def __str__(self) -> str:
        if self.as_main:
            return f"python -m {self.module}"
        if self.keywords:
            return f"{self.module}({'=..., '.join(self.keywords)}=...)"
        names = ", ".join(self.names)
        return f"from {self.module} import {names}" if names else f"import {self.module}"


class AbsentPart(Record):
    """A module that the job certainly imports from one of its own packages, which lacks it."""

    module: str  # it begins with a dot if a script makes a relative import
    location: Optional[Location]
    package: str  # the folder or file of the package, or else that script


class JobImports(Record):
    """The imports of other people's code that the job certainly runs, in the job's order."""

    imports: Tuple[JobImport, ...] = ()
    absent_parts: Tuple[AbsentPart, ...] = ()
    cut_short: Optional[str] = None  # why some imports are left out, or will only be looked for


class FailedImport(Record):
    """An import that did not work. A crash is reported as an error of the type "Crash"."""

    statement: JobImport
    errors: ErrorChain


class ImportTrial(Record):
    """What became of the job's imports. A failed import does not stop the later ones."""

    failed: Tuple[FailedImport, ...] = ()
    imported: bool = True  # False if the modules were only looked for, as with --quick


class OwnModuleKind(Name):
    """Why Python does not find a module that belongs to the project."""

    OFF_PATH = "off-path"  # its folder is not among those that Python searches
    NOT_BUILT = "not-built"  # a setup.py in the project has to compile or write it
    SUBMODULE = "submodule"  # it lies in a git submodule that has not been fetched
    PART_MISSING = "part-missing"  # the project's package is found, and lacks this module
    RELATIVE = "relative"  # a script makes a relative import, which works only with -m
    HIDDEN = "hidden"  # a folder without __init__.py loses to an installed package of its name


class OwnModule(Record):
    """A module of the project that the job cannot import. Paths are absolute."""

    kind: OwnModuleKind
    module: str  # the dotted name that is not found
    path: str  # the module, the submodule's folder, the setup.py, or the package that lacks it
    folder: str  # what has to be on sys.path, or the repository that has the submodule
    location: Optional[Location] = None  # the import
    installable: Optional[str] = None  # the folder for `pip install -e`, if there is one
    run_as: Optional[str] = None  # the script's module name, if `python -m` would find the module
    is_built_in_place: bool = False  # it is not built, and belongs in a package that is found


class OwnModules(Record):
    """The absent modules that are the project's own, so that no registry has them."""

    found: Mapping[str, OwnModule] = field(default_factory=dict)  # by top-level name


class ProjectBuild(Record):
    """Runs the project's setup.py in the sandbox, when it is called."""

    # Returns the new modules by their paths in the project, or raises Unknown.
    build: Callable[[OwnModule], Mapping[str, bytes]]
