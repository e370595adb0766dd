"""nvcc. A prebuilt torch carries its own CUDA runtime, so nvcc matters only to what compiles."""

from typing import Iterator, Sequence, Tuple

from envdoctor.model.job import Compilation, Compilers
from envdoctor.model.machine import Host, Toolkit
from envdoctor.model.python import TorchBuild
from envdoctor.model.settings import Target
from envdoctor.model.units import MajorMinor
from envdoctor.plugin import Finding, NotApplicable, Unknown, check, error, note, warning

USERS = {
    "build": "a CUDA extension is built",
    "jit": "a CUDA extension is compiled on first use",
    "deepspeed": "DeepSpeed compiles its operators on first use",
}
HARMLESS = "That is harmless: nothing here compiles CUDA code."


def _cuda_of(build: TorchBuild) -> MajorMinor:
    if not build.cuda:
        raise NotApplicable("not a CUDA build")
    return build.cuda


def _get_toolkit(cuda: MajorMinor, toolkit: Toolkit, host: Host) -> Tuple[str, Sequence[str]]:
    for home, version in toolkit.installed:
        if version == cuda:
            return f"Use the CUDA {cuda} toolkit that is installed:", [
                host.shell.export("CUDA_HOME", home)
            ]
    if host.system == "windows":
        return f"Install the CUDA {cuda} toolkit.", [f"winget install Nvidia.CUDA --version {cuda}"]
    installer = "apt-get" if "debian" in host.distribution else "dnf"
    # The package called cuda would bring a driver too, which breaks WSL.
    return f"Install the CUDA {cuda} toolkit from NVIDIA's repository, and select it:", [
        host.as_root(f"{installer} install cuda-toolkit-{cuda.major}-{cuda.minor}"),
        host.shell.export("CUDA_HOME", f"/usr/local/cuda-{cuda}"),
    ]


def _finding(
    message: str,
    users: Sequence[Compilation],
    fatal: Sequence[Compilation],
    advice: Tuple[str, Sequence[str]],
) -> Finding:
    if not users:
        return note(f"{message} {HARMLESS}")
    return (error if any(user.certain for user in fatal) else warning)(
        message,
        evidence=[
            USERS[user.kind] + (f" at {user.location}" if user.location else "") for user in users
        ],
        remedy=advice[0],
        commands=advice[1],
        location=users[0].location,
    )


@check("toolkit.missing", advisory=True)
def missing(
    toolkit: Toolkit, build: TorchBuild, compilers: Compilers, host: Host
) -> Iterator[Finding]:
    """Extensions and DeepSpeed's operators need nvcc."""
    cuda = _cuda_of(build)
    if not toolkit.nvcc and not toolkit.home_variable:
        users = compilers.users
        yield _finding("nvcc is not installed.", users, users, _get_toolkit(cuda, toolkit, host))


@check("toolkit.home-invalid", advisory=True)
def home_invalid(
    toolkit: Toolkit, build: TorchBuild, compilers: Compilers, host: Host
) -> Iterator[Finding]:
    """CUDA_HOME, when set, is the only place where torch looks for nvcc."""
    cuda = _cuda_of(build)
    if toolkit.home_variable and not toolkit.nvcc:
        message = f"{toolkit.home_variable} is {toolkit.home}, which has no bin/nvcc."
        yield _finding(message, compilers.users, compilers.users, _get_toolkit(cuda, toolkit, host))


def _refuses(user: Compilation, nvcc: MajorMinor, cuda: MajorMinor, skip_check: bool) -> bool:
    if user.kind == "deepspeed":  # it lets minor versions differ up to CUDA 12 only
        return not skip_check and (nvcc.major != cuda.major or cuda.major >= 13)
    return user.kind == "build" and nvcc.major != cuda.major  # load() makes no such check


@check("toolkit.version-mismatch", advisory=True)
def version_mismatch(
    toolkit: Toolkit, build: TorchBuild, compilers: Compilers, host: Host, target: Target
) -> Iterator[Finding]:
    """torch refuses to build an extension with an nvcc of another major version."""
    cuda, nvcc = _cuda_of(build), toolkit.version
    if toolkit.nvcc and not nvcc:
        raise Unknown(f"{toolkit.nvcc} does not state its version")
    if not nvcc or nvcc == cuda:
        return
    message = f"nvcc is CUDA {nvcc}, and torch is built for {cuda}."
    skip_check = target.env.get("DS_SKIP_CUDA_CHECK") == "1"
    fatal = [user for user in compilers.users if _refuses(user, nvcc, cuda, skip_check)]
    if compilers.users and not fatal and nvcc.major == cuda.major:
        yield note(f"{message} A differing minor version still compiles.")
    else:
        yield _finding(message, compilers.users, fatal, _get_toolkit(cuda, toolkit, host))
