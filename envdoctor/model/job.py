"""Facts about the training job."""

from dataclasses import dataclass, field
from typing import Mapping, NamedTuple, Optional, Tuple

from envdoctor.model.findings import Location


@dataclass(frozen=True)
class Launch:
    """The command that the user trains with."""

    words: Tuple[str, ...]
    launcher: str  # python, torchrun, torch.distributed.launch, accelerate, deepspeed or unknown
    program: Optional[str] = None
    script: Optional[str] = None
    module: Optional[str] = None
    arguments: Tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    processes: Optional[int] = None  # on this machine, if the command says
    processes_word: Optional[int] = None  # which word says it
    cpu: bool = False


class Span(NamedTuple):
    """Where an expression or a definition starts. Columns count UTF-8 bytes, as ast does."""

    path: str
    line: int
    column: int


@dataclass(frozen=True)
class Handover:
    """A place where the job starts worker processes."""

    what: str  # DataLoader(num_workers=2)
    location: Location
    start_method: str
    condition: Optional[str] = None  # what it depends on, where reading could not tell


@dataclass(frozen=True)
class Unpicklable:
    kind: str  # function, lambda or class
    name: str  # as pickle would say it: main.<locals>.collate_fn
    span: Span
    location: Location
    first_line: str
    route: str  # dataset.transform.steps[1]
    handover: Handover
    captures: Tuple[str, ...] = ()
    holders: Tuple[str, ...] = ()  # the captures that in turn hold it
    obstacle: Optional[str] = None  # something that it captures and that cannot be sent either

    @property
    def subject(self) -> str:
        return f"{self.location.file}: {self.name}: {self.first_line}"


@dataclass(frozen=True)
class Unguarded:
    """Workers that start while the script is being imported."""

    location: Location  # of the statement outside any function
    block_line: int  # where the unindented statement that holds it starts
    handover: Handover


@dataclass(frozen=True)
class NcclRequest:
    call: Location
    argument: Optional[Span]  # the call's backend argument, if it is written there
    origin: Optional[Span]  # where the value is written, if in Python source
    decided_at: Location
    certain: bool = True


@dataclass(frozen=True)
class Compilation:
    kind: str  # build, jit or deepspeed
    location: Optional[Location]  # None: known from the command or the installed packages
    certain: bool = True


@dataclass(frozen=True)
class Compilers:
    """Everything here that would call nvcc."""

    users: Tuple[Compilation, ...] = ()


@dataclass(frozen=True)
class Reading:
    """What the job's source would do on one platform, in a build without NCCL."""

    unpicklable: Tuple[Unpicklable, ...] = ()
    unguarded: Tuple[Unguarded, ...] = ()
    nccl: Tuple[NcclRequest, ...] = ()
    compilations: Tuple[Compilation, ...] = ()
    gaps: Tuple[str, ...] = ()  # what could not be read


@dataclass(frozen=True)
class JobSource:
    here: Reading
    on_windows: Reading
