"""Facts that come from reading the job's source."""

from typing import Optional, Tuple

from envdoctor.model.findings import Location
from envdoctor.model.job.start import Start
from envdoctor.model.record import Name, Record


class Span(Record):
    """Where an expression or a definition starts. Columns count UTF-8 bytes, as ast does."""

    path: str
    line: int
    column: int


ANY_START_METHOD = "any"


class WorkerStart(Record):
    """A place where the job starts worker processes."""

    what: str  # the call, with its worker count if it has one: DataLoader(num_workers=2)
    location: Location
    start_method: str  # as multiprocessing names it, or ANY_START_METHOD
    condition: Optional[str] = None  # what must hold for it to happen, if that is not known

    @property
    def by_loader(self) -> bool:
        """Whether a DataLoader starts the workers, and not a pool or a process of the job's."""
        return self.what.partition("(")[0] == "DataLoader"

    @property
    def always_pickles(self) -> bool:
        """Whether what is sent is pickled under fork too, as the tasks of a pool are."""
        return self.start_method == ANY_START_METHOD


class UnpicklableKind(Name):
    FUNCTION = "function"
    LAMBDA = "lambda"
    CLASS = "class"
    LOCK = "lock"
    MODULE = "module"
    HANDLE = "handle"  # any other object that never pickles, such as an open file


class HeldObject(Name):
    """The objects that the analysis knows never to pickle, as Unpicklable.name calls them."""

    LOCK = "a thread lock"
    THREADING = "a threading object"
    MODULE = "a module"
    FILE = "an open file"
    CONNECTION = "an open connection"
    GENERATOR = "a generator"
    DICT_VIEW = "a view of a dict"
    POOL = "a process pool"


class Unpicklable(Record):
    """Something that the job sends to its workers, and that pickle cannot send."""

    kind: UnpicklableKind
    name: str  # a qualified name such as main.<locals>.collate_fn, or what the object is
    span: Span
    location: Location
    first_line: str
    route: str  # how it is reached from what is sent: dataset.transform.steps[1]
    handover: WorkerStart
    captures: Tuple[str, ...] = ()  # the variables of enclosing functions that it uses
    holders: Tuple[str, ...] = ()  # the captured variables that in turn refer to it
    obstacle: Optional[str] = None  # something that it captures and that cannot be sent either

    @property
    def subject(self) -> str:
        return f"{self.location.file}: {self.name}: {self.first_line}"

    @property
    def is_dict_view(self) -> bool:
        return self.name == HeldObject.DICT_VIEW

    @property
    def is_generator(self) -> bool:
        """A rehearsal names an object by its type, which may also be async_generator."""
        return self.kind == UnpicklableKind.HANDLE and "generator" in self.name


class Unguarded(Record):
    """Workers that start while the script is being imported."""

    location: Location  # the statement, outside any function, that leads to their start
    block_line: int  # the first line of the unindented statement that holds that one
    handover: WorkerStart
    path: str = ""


class LostState(Record):
    """Something that the parent sets at run time, and that a spawned worker reads."""

    name: str
    location: Location  # where it is set
    handover: WorkerStart
    evidence: str
    captured: bool = False  # an unpicklable function reads it, so fixing that one fixes this too


class Decoy(Record):
    """A config entry for the backend or the worker count that the job does not use."""

    key: str
    location: Location


class MissingPath(Record):
    """An input that the command or a config names, and that does not exist."""

    path: str
    key: str  # the flag or the config entry
    location: Optional[Location]  # None if it is given on the command line
    opened_at: Optional[Location]
    certain: bool


class Ranks(Record):
    """A process count that the job itself sets, for one process on each GPU."""

    count: int
    what: str  # the call that sets it, for display
    location: Location


class NcclRequest(Record):
    """A call of init_process_group that asks for the NCCL backend."""

    call: Location
    argument: Optional[Span]  # the call's backend argument, if it is written there
    origin: Optional[Span]  # where the value is written, if that is in Python source
    decided_at: Location
    certain: bool = True


class CompilationKind(Name):
    BUILD = "build"  # CUDAExtension
    JIT = "jit"  # load or load_inline of torch.utils.cpp_extension
    DEEPSPEED = "deepspeed"  # it compiles an operator only if its config asks for one
    DEEPSPEED_OPERATOR = "deepspeed-operator"  # such as FusedAdam, which the job creates itself


class Compilation(Record):
    """Something that compiles CUDA code."""

    kind: CompilationKind
    location: Optional[Location]  # None if it is known from the command or the installed packages
    certain: bool = True


class Compilers(Record):
    """Everything in the job or its environment that would call nvcc."""

    users: Tuple[Compilation, ...] = ()


class Use(Record):
    """A package that the job imports, or a call of torch.compile."""

    name: str
    location: Location
    certain: bool


class DataLoaderCall(Record):
    """A place where the job creates a DataLoader."""

    location: Location
    workers: Optional[int]  # None if the number is not known
    pins: bool = False  # whether it uses pinned memory
    pins_at: Optional[Span] = None  # its pin_memory argument


class Group(Record):
    """A call of init_process_group whose processes find each other over TCP."""

    location: Location
    call: Optional[Span]
    port: Optional[int] = None
    port_at: Optional[Location] = None
    hosts: bool = False  # whether rank 0 is on this machine
    libuv: Optional[bool] = None  # whether the job asks for libuv, or None if it does not say


class Reading(Record):
    """What the job's source would do on one platform, in a build without NCCL."""

    unpicklable: Tuple[Unpicklable, ...] = ()
    unguarded: Tuple[Unguarded, ...] = ()
    nccl: Tuple[NcclRequest, ...] = ()
    compilations: Tuple[Compilation, ...] = ()
    lost: Tuple[LostState, ...] = ()
    decoys: Tuple[Decoy, ...] = ()
    missing_paths: Tuple[MissingPath, ...] = ()
    ranks: Optional[Ranks] = None
    worker_globals: Tuple[str, ...] = ()  # the script's names that code in workers can reach
    loaders: Tuple[Tuple[Location, bool], ...] = ()  # each loader, and whether it has workers
    gaps: Tuple[str, ...] = ()  # what could not be read
    uses: Tuple[Use, ...] = ()
    feeds: Tuple[DataLoaderCall, ...] = ()
    groups: Tuple[Group, ...] = ()
    unreadable_modules: Tuple[str, ...] = ()  # the files among the gaps that are Python modules
    fatal: bool = False  # Python itself refuses one of those, and the job is sure to run it
    start: Start = Start()

    def use_of(self, *names: str) -> Optional[Use]:
        """Return a use of any of these names, preferring one that is certain."""
        uses = (use for use in self.uses if use.name in names)
        return max(uses, key=lambda use: use.certain, default=None)

    def decoy_lines(self, word: str) -> Tuple[str, ...]:
        """Return lines of evidence for the unused config entries whose name holds the word."""
        about = (decoy for decoy in self.decoys if word in decoy.key.rpartition(".")[2])
        return tuple(
            f"{d.key} at {d.location} is a decoy: this run does not use it" for d in about
        )[:3]


class SourceReading(Record):
    """What the job's source would do on the judged platform, and on Windows."""

    here: Reading
    on_windows: Reading

    @property
    def lacks_an_input(self) -> bool:
        """Whether a file or folder that the job needs on this machine is certainly missing."""
        return any(each.certain for each in self.here.missing_paths)


class JobSource(SourceReading):
    """The reading, with what a rehearsal has added to it."""


class ProjectFiles(Record):
    """The project's Python files and notebooks, which a rewrite must not break."""

    paths: Tuple[str, ...]
    roots: Tuple[str, ...]  # the folders from which the job imports
    script: Optional[str]


class Pin(Record):
    """A requirement of the project on torch."""

    specifier: str
    location: Location


class Pins(Record):
    """The versions of torch that the project's requirement files ask for."""

    pins: Tuple[Pin, ...] = ()


class StdlibPatches(Record):
    """Lines of the standard library's multiprocessing that bring in another pickler."""

    lines: Tuple[Tuple[Location, str], ...] = ()
