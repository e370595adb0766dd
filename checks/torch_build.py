"""Whether the installed torch suits this machine, and works on it."""

import os
from typing import Iterator, Optional

from envdoctor.knowledge.cuda import driver_runs, has_kernels, oldest_driver
from envdoctor.knowledge.torch_builds import ListedArchs, listed_archs, variant_of
from envdoctor.model.machine import Host, UsableGpus
from envdoctor.model.python import Interpreter, TorchBuild, TorchRuntime
from envdoctor.model.settings import Target
from envdoctor.plugin import Finding, NotApplicable, Unknown, check, error, note, warning

from .driver_fault import DriverFault

NO_KERNEL = "no kernel image"


@check("torch.missing")
def missing(interpreter: Interpreter, host: Host, target: Target) -> Iterator[Finding]:
    """Each Python environment has its own packages."""
    if not interpreter.torch_origin:
        yield error(
            "torch is not installed in this Python.",
            evidence=[f"{target.python} (Python {interpreter.version})"],
            remedy="Install it. If you train in another environment, activate that or pass "
            "--python.",
            commands=[host.shell.command([target.python, "-m", "pip", "install", "torch"])],
        )


@check("torch.shadowed")
def shadowed(interpreter: Interpreter) -> Iterator[Finding]:
    """Python looks beside the script first, so a torch.py there is imported in torch's place."""
    origin = interpreter.torch_origin
    if origin and os.path.basename(origin) == "torch.py":
        yield error(
            f"{origin} is imported in place of torch.", remedy="Give that file another name."
        )


@check("torch.import-fails", symptom_of="torch.shadowed")
def import_fails(runtime: TorchRuntime) -> Iterator[Finding]:
    """torch is imported in a child process, so that a crash or a hang becomes this finding."""
    if runtime.import_problem:
        hung = " hung " in runtime.import_problem[0]
        slow = "On a slow disk, allow more time with --timeout. Otherwise reinstall it."
        yield error(
            "torch is installed, but importing it fails.",
            evidence=runtime.import_problem,
            remedy=slow if hung else "Restore what the error names, or reinstall torch.",
        )


@check("torch.import-noise", advisory=True)
def import_noise(runtime: TorchRuntime) -> Iterator[Finding]:
    """What is printed during the import also ends up in every worker's output."""
    if runtime.noise:
        yield note(f"Importing torch prints: {runtime.noise[0]}", evidence=runtime.noise[:5])


@check("torch.exit-crash", advisory=True)
def exit_crash(runtime: TorchRuntime) -> Iterator[Finding]:
    """A crash as Python exits loses no training, but a launcher or a scheduler reports failure."""
    if runtime.exit_problem:
        yield warning(f"torch works, but Python then {runtime.exit_problem} as it ended.")


@check("torch.cpu-only")
def cpu_only(
    build: TorchBuild, fault: DriverFault, usable: Optional[UsableGpus]
) -> Iterator[Finding]:
    """A plain `pip install torch` gives a CPU build on Windows. No toolkit changes that."""
    if build.kind == "cpu" and fault.id != "cuda.no-gpu":
        yield error(
            f"torch {build.version} is a CPU-only build, so it cannot use the GPU.",
            evidence=[
                f"{usable.gpus[0]} and its driver work" if usable else None,
                "torch.version.cuda is None",
            ],
            remedy="Install a CUDA build of torch"
            + ("." if usable else ", once the driver works."),
        )


@check("torch.driver-too-old")
def driver_too_old(
    build: TorchBuild, usable: UsableGpus, runtime: Optional[TorchRuntime], host: Host
) -> Iterator[Finding]:
    """A torch build needs a driver of its own CUDA major version, or a newer one."""
    if not build.cuda or driver_runs(usable.cuda, build.cuda) or (runtime and runtime.ran_on(0)):
        return
    floor = oldest_driver(build.cuda, windows=bool(host.wsl) or host.system == "windows")
    yield error(
        f"torch is built for CUDA {build.cuda}, but the driver stops at CUDA {usable.cuda}.",
        evidence=[
            f"torch {build.version} needs driver {floor} or newer"
            if floor
            else f"torch {build.version}",
            usable.driver_version and f"this driver is {usable.driver_version}",
        ],
        remedy="Install a build of torch that this driver can run, or update the driver.",
        commands=host.driver_update,
    )


@check("torch.gpu-unsupported")
def gpu_unsupported(
    build: TorchBuild,
    usable: UsableGpus,
    runtime: Optional[TorchRuntime],
    host: Host,
    target: Target,
) -> Iterator[Finding]:
    """A build has kernels for some generations of GPU only. is_available() is true regardless."""
    if not build.cuda:
        raise NotApplicable("not a CUDA build")
    runtime = runtime or TorchRuntime()
    stated = build.archs or (runtime.build.archs if runtime.build else ())
    known = (
        ListedArchs(stated, True)
        if stated
        else listed_archs(build.release, variant_of(build.cuda), host)
    )
    driver = usable.cuda if driver_runs(usable.cuda, build.cuda) else build.cuda
    refused = {kernel.index for kernel in runtime.kernels if NO_KERNEL in str(kernel.problem)}
    lacking = [
        gpu
        for gpu in usable.gpus
        if gpu.index in refused
        or (
            known
            and not runtime.ran_on(gpu.index)
            and not has_kernels(known.archs, gpu.capability, build.cuda, driver)
        )
    ]
    if lacking:
        gpu = lacking[0]
        needed, sure = (
            gpu.index < target.gpus,
            gpu.index in refused or bool(known and known.certain),
        )
        yield (error if needed and sure else warning)(
            f"torch {build.version} {'has' if sure else 'seems to have'} no kernels for {gpu}.",
            evidence=[
                f"the GPU has compute capability {gpu.capability}",
                f"the build covers {', '.join(map(str, known.archs))}" if known else None,
                None if needed else f"the job uses only the first {target.gpus} of the GPUs",
            ],
            remedy="Install a build of torch that covers this GPU.",
        )
    elif not known and not runtime.ran_on(0):
        raise Unknown(f"torch {build.version} does not list its GPUs, and no kernel was run")


@check(
    "torch.kernel-fails",
    symptom_of=("cuda", "wsl", "torch.driver-too-old", "torch.gpu-unsupported", "memory.gpu-busy"),
)
def kernel_fails(runtime: TorchRuntime, build: TorchBuild, usable: UsableGpus) -> Iterator[Finding]:
    """The proof that torch can use the GPU: a few kernels, compared with the CPU's results."""
    if build.kind != "cuda":
        raise NotApplicable("not a CUDA build")
    if runtime.import_problem:
        raise NotApplicable("torch does not import")
    remedy = "Reinstall torch. If this stays, update the driver."
    if runtime.device_problem:
        yield error("torch cannot start CUDA.", evidence=[runtime.device_problem], remedy=remedy)
    for kernel in runtime.kernels:
        if kernel.problem:
            message = f"A small computation fails on GPU {kernel.index}."
            yield error(
                message, evidence=[kernel.problem], remedy=remedy, subject=str(kernel.index)
            )


@check("torch.other-vendor")
def other_vendor(
    build: TorchBuild, runtime: Optional[TorchRuntime], host: Host, target: Target
) -> Iterator[Finding]:
    """ROCm, XPU and MPS builds are healthy, for other GPUs whose drivers are not examined."""
    if not build.other_vendor or not target.gpus or (runtime and runtime.import_problem):
        raise NotApplicable("no ROCm, XPU or MPS device is wanted")
    vendor = "ROCm" if build.kind == "rocm" else build.kind.upper()
    name = f"torch {build.version} is a build for {vendor}"
    node = {"rocm": "kfd", "xpu": "dri"}.get(build.kind)
    if runtime:
        problem = runtime.device_problem or next(
            (k.problem for k in runtime.kernels if k.problem), None
        )
        if problem:
            raise Unknown(f"{name}, whose driver envdoctor cannot examine, and it says: {problem}")
        if runtime.device_count < target.gpus:
            yield error(f"The job needs {target.gpus} GPUs, and torch sees {runtime.device_count}.")
    elif node and host.system == "linux" and not {node, "dxg"} & set(host.device_nodes):
        raise Unknown(f"{name}, and /dev/{node}, through which it reaches the GPU, is absent")
