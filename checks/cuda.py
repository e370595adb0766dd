"""The GPU and its driver."""

import os
from typing import Iterator, Optional, Tuple

from envdoctor.model.machine import CudaDriver, Exports, Host, Nvml, UsableGpus
from envdoctor.model.settings import Settings, Target
from envdoctor.model.units import count
from envdoctor.plugin import Finding, check, error

from .driver_fault import DriverFault

SCHEDULERS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")


def _restart(host: Host) -> Tuple[str, ...]:
    if host.wsl:
        return ("wsl.exe --shutdown",)
    if host.container:
        return ()
    return ("shutdown /r /t 0",) if host.system == "windows" else (host.as_root("reboot"),)


def _where(host: Host) -> str:
    return " on the host, outside this container" if host.container else ""


@check("cuda.no-gpu")
def no_gpu(fault: DriverFault, host: Host, settings: Settings) -> Iterator[Finding]:
    """CUDA needs an NVIDIA GPU. No driver, toolkit or torch build makes up for one."""
    if fault.id == "cuda.no-gpu":
        yield error(
            "This machine has no NVIDIA GPU that can be found.",
            evidence=[
                "no NVIDIA card is on the PCI bus" if host.nvidia_card is False else None,
                fault.evidence,
            ],
            remedy="Use a machine that has one, or train on the CPU by adding --gpus 0:",
            commands=[host.shell.command(_cpu_check(settings))],
        )


def _cpu_check(settings: Settings) -> Tuple[str, ...]:
    python = ("--python", settings.python) if settings.python else ()
    launch = ("--", *settings.launch) if settings.launch else ()
    return ("envdoctor", "check", "--gpus", "0", *python, *launch)


@check("cuda.no-driver")
def no_driver(fault: DriverFault, host: Host) -> Iterator[Finding]:
    """torch brings its own CUDA runtime, but the driver must come from the system."""
    if fault.id != "cuda.no-driver":
        return
    if host.wsl:
        yield error(
            "Windows has no NVIDIA driver that it shares with WSL.",
            evidence=["/usr/lib/wsl/lib holds no libcuda"],
            remedy="If the PC has an NVIDIA GPU, install its driver in Windows, never inside WSL.",
            commands=[*host.driver_update, *_restart(host)],
        )
        return
    unloaded = host.system == "linux" and not host.module_version
    yield error(
        "There is an NVIDIA GPU, but its driver is not installed or not loaded.",
        evidence=[fault.evidence, "the nvidia kernel module is not loaded" if unloaded else None],
        remedy=f"Install the NVIDIA driver{_where(host)}, then restart.",
        commands=host.driver_update,
    )


@check("cuda.container-without-gpu")
def container_without_gpu(fault: DriverFault) -> Iterator[Finding]:
    """A container gets the GPU and the driver from its runtime, and only when it asks."""
    if fault.id == "cuda.container-without-gpu":
        yield error(
            "This container was started without a GPU.",
            evidence=[fault.evidence],
            remedy="Start it again from the host with --gpus all, which needs NVIDIA's "
            "Container Toolkit.",
            commands=["docker run --gpus all IMAGE"],
        )


@check("cuda.devices-hidden")
def devices_hidden(
    fault: DriverFault, nvml: Optional[Nvml], host: Host, target: Target
) -> Iterator[Finding]:
    """CUDA reads CUDA_VISIBLE_DEVICES up to its first invalid entry. Schedulers set it on
    purpose, so it is reported and never changed."""
    if fault.id != "cuda.devices-hidden":
        return
    cards = nvml.cards if nvml else ()
    message = f"CUDA_VISIBLE_DEVICES={target.env['CUDA_VISIBLE_DEVICES']!r} hides every GPU."
    evidence = [f"the machine has GPU {card.index}: {card.name}" for card in cards[:8]]
    if any(name in target.env for name in SCHEDULERS):
        yield error(message, evidence=evidence, remedy="Ask the scheduler for a GPU for this job.")
        return
    indexes = ",".join(str(card.index) for card in cards[: target.gpus]) or "0"
    yield error(
        message,
        evidence=evidence,
        remedy="Name GPUs that exist, here and wherever the variable is set.",
        commands=[host.shell.export("CUDA_VISIBLE_DEVICES", indexes)],
    )


def _wrong_library(
    what: str, fault: DriverFault, driver: CudaDriver, exports: Exports, host: Host
) -> Finding:
    folders = exports.folders("LD_LIBRARY_PATH")
    guilty = [folder for folder in folders if folder in driver.search_folders]
    lines = [line for folder in guilty for line in exports.setting("LD_LIBRARY_PATH", folder)]
    rest = ":".join(folder for folder in folders if folder not in guilty)
    source = "LD_LIBRARY_PATH" if guilty else "the loader's path (/etc/ld.so.conf.d)"
    return error(
        f"{what} is loaded in place of the driver's libcuda.",
        evidence=[fault.evidence],
        remedy=f"Take {guilty[0] if guilty else os.path.dirname(str(driver.path))} out of "
        f"{source}.",
        commands=[host.shell.export("LD_LIBRARY_PATH", rest or None)] if guilty else (),
        location=lines[0].location if lines else None,
    )


@check("cuda.stub-library")
def stub_library(
    fault: DriverFault, driver: CudaDriver, exports: Exports, host: Host
) -> Iterator[Finding]:
    """A toolkit's stubs folder holds a libcuda for linking only. Every call to it fails."""
    if fault.id == "cuda.stub-library":
        yield _wrong_library("The CUDA toolkit's stub", fault, driver, exports, host)


@check("cuda.compat-library")
def compat_library(
    fault: DriverFault, driver: CudaDriver, exports: Exports, host: Host
) -> Iterator[Finding]:
    """cuda-compat's libcuda works only on data-centre GPUs, and only over an older driver."""
    if fault.id == "cuda.compat-library":
        yield _wrong_library(
            "A cuda-compat library that does not suit", fault, driver, exports, host
        )


@check("cuda.driver-mismatch")
def driver_mismatch(fault: DriverFault, host: Host) -> Iterator[Finding]:
    """After a driver upgrade, the old kernel module stays loaded until the next start."""
    if fault.id == "cuda.driver-mismatch":
        yield error(
            "The driver's libraries do not match its running kernel module, as after an upgrade.",
            evidence=[
                fault.evidence,
                host.module_version and f"loaded module: {host.module_version}",
            ],
            remedy=f"Restart the machine{_where(host)}.",
            commands=_restart(host),
        )


@check("cuda.fabric-manager")
def fabric_manager(fault: DriverFault, host: Host) -> Iterator[Finding]:
    """GPUs joined by NVSwitch wait for the fabric manager of the driver's own version."""
    if fault.id == "cuda.fabric-manager":
        yield error(
            "The GPUs are waiting for NVIDIA's fabric manager.",
            evidence=[fault.evidence],
            remedy=f"Start the service{_where(host)}. Its version must equal the driver's.",
            commands=[host.as_root("systemctl restart nvidia-fabricmanager")],
        )


@check("cuda.driver-stuck")
def driver_stuck(fault: DriverFault, host: Host) -> Iterator[Finding]:
    """A driver can hang, crash or answer "unknown error" after a suspend or a GPU fault."""
    if fault.id == "cuda.driver-stuck":
        yield error(
            "The NVIDIA driver is stuck.",
            evidence=[fault.evidence],
            remedy="Save your work and restart "
            f"{'WSL' if host.wsl else 'the machine'}{_where(host)}.",
            commands=_restart(host),
        )


@check("cuda.init-fails")
def init_fails(fault: DriverFault, nvml: Optional[Nvml], host: Host) -> Iterator[Finding]:
    """The driver loads but shows no GPU, for none of the reasons that have their own finding."""
    if fault.id == "cuda.init-fails":
        yield error(
            "The NVIDIA driver does not start CUDA.",
            evidence=[
                fault.evidence,
                f"NVML: {nvml.init_error}" if nvml and nvml.init_error else None,
            ],
            remedy="See what nvidia-smi says. If a restart does not help, reinstall the driver.",
            commands=["nvidia-smi"],
        )


@check("cuda.too-few-gpus")
def too_few_gpus(usable: UsableGpus, settings: Settings, target: Target) -> Iterator[Finding]:
    """--gpus asks for more GPUs than CUDA shows."""
    if settings.gpus and settings.gpus > len(usable.gpus):
        mask = target.env.get("CUDA_VISIBLE_DEVICES")
        yield error(
            f"The job needs {count(settings.gpus, 'GPU')}, and CUDA shows {len(usable.gpus)}.",
            evidence=[*map(str, usable.gpus[:8]), mask and f"CUDA_VISIBLE_DEVICES={mask}"],
            remedy="Train on fewer GPUs"
            + (", or name more in CUDA_VISIBLE_DEVICES." if mask else "."),
        )
