"""WSL, where the only driver is Windows's, shared through /usr/lib/wsl/lib."""

from typing import Iterator, Optional

from envdoctor.model.machine import WSL_LIB, CudaDriver, Exports, Host, Wsl
from envdoctor.model.python import Packages, TorchBuild
from envdoctor.model.units import numbers
from envdoctor.plugin import Finding, NotApplicable, check, error, note, warning

from .driver_fault import DriverFault


@check("wsl.no-gpu-support")
def no_gpu_support(wsl: Wsl, fault: DriverFault, host: Host) -> Iterator[Finding]:
    """The GPU reaches WSL through /dev/dxg, which needs WSL 2 and a current Windows."""
    if fault.id != "wsl.no-gpu-support":
        return
    if wsl.version == 1:
        name = host.shell.quote(wsl.distribution or "DISTRIBUTION")
        yield error(
            "This is WSL 1, which cannot use a GPU.",
            evidence=[f"kernel {host.kernel}"],
            remedy="Convert it to WSL 2, from PowerShell:",
            commands=[f"wsl.exe --set-version {name} 2"],
        )
    else:
        yield error(
            "WSL is not passing any GPU through.",
            evidence=["/dev/dxg does not exist"],
            remedy="Update Windows and WSL, and remove any gpuSupport=false from .wslconfig.",
            commands=["wsl.exe --update", "wsl.exe --shutdown"],
        )


@check("wsl.linux-driver")
def linux_driver(wsl: Wsl, fault: DriverFault, driver: CudaDriver, host: Host) -> Iterator[Finding]:
    """Packages such as nvidia-utils, cuda and cuda-drivers bring a Linux driver, which cannot
    work in WSL. It does harm when the loader finds its libraries before Windows's."""
    if not wsl.linux_driver:
        return
    packages = sorted({file.package for file in wsl.linux_driver if file.package})
    remover = "apt-get remove" if "debian" in host.distribution else None
    remover = remover or ("pacman -R" if "arch" in host.distribution else "dnf remove")
    removal = (
        [host.as_root(f"{remover} {' '.join(map(host.shell.quote, packages))}")] if packages else []
    )
    files = [f"{f.path} is from {f.package or 'no known package'}" for f in wsl.linux_driver[:4]]
    if fault.id == "wsl.linux-driver":
        yield error(
            "A Linux NVIDIA driver inside WSL hides the Windows driver, and cannot reach the GPU.",
            evidence=[
                fault.evidence,
                *files,
                *(f"LD_LIBRARY_PATH holds {f}" for f in driver.search_folders),
            ],
            remedy=f"Make the loader find {WSL_LIB} first, or remove the Linux driver.",
            commands=removal,
        )
    else:
        yield note(
            f"A Linux NVIDIA driver ({', '.join(packages) or wsl.linux_driver[0].path}) is "
            "installed "
            "inside WSL. CUDA is not using it.",
            evidence=files,
            remedy=f"It can go: {removal[0]}" if removal else "",
            commands=removal,
        )


@check("wsl.loader-path")
def loader_path(wsl: Wsl, fault: DriverFault, host: Host) -> Iterator[Finding]:
    """WSL normally adds its driver folder to the loader's path at each start."""
    if fault.id == "wsl.loader-path":
        listed = WSL_LIB in wsl.loader_folders
        yield error(
            f"The Windows driver is in {WSL_LIB}, but programs do not look there.",
            evidence=[
                fault.evidence,
                "the loader's cache is stale"
                if listed
                else "no file in /etc/ld.so.conf.d names it",
            ],
            remedy="Add the folder to the loader's path.",
        )


def _cudnn_8(build: Optional[TorchBuild], packages: Optional[Packages]) -> bool:
    """cuDNN 8 opens libcuda.so at the first convolution."""
    installed = packages.installed.values() if packages else ()
    wheels = [package for package in installed if package.name.startswith("nvidia-cudnn")]
    if wheels:
        return all(wheel.version.startswith("8.") for wheel in wheels)
    return bool(build and build.cuda and (1, 13) <= numbers(build.version)[:2] <= (2, 3))


@check("wsl.libcuda-link")
def libcuda_link(
    wsl: Wsl,
    fault: DriverFault,
    driver: CudaDriver,
    build: Optional[TorchBuild],
    packages: Optional[Packages],
) -> Iterator[Finding]:
    """torch opens libcuda.so.1, but linkers, cuDNN 8, older Triton and bitsandbytes want the
    plain name libcuda.so. WSL's own copy of it is not in the loader's cache."""
    remedy = "Link it to the Windows driver, in a folder that survives a restart."
    if fault.id == "wsl.libcuda-link":
        evidence = [fault.evidence, f"{WSL_LIB} holds {', '.join(wsl.libraries)}"]
        yield error(
            "WSL's driver has no libcuda.so.1, which torch loads.", evidence=evidence, remedy=remedy
        )
        return
    if not driver.gpus or not wsl.libraries:
        raise NotApplicable("WSL's driver library is not in use")
    if driver.unversioned_path:
        return
    if "libcuda.so" not in wsl.libraries:
        yield error(
            "libcuda.so is missing, so whatever loads or links that name will fail.",
            evidence=[
                f"{WSL_LIB} holds only {', '.join(wsl.libraries)}",
                "torch sees the GPU without it; cuDNN 8, older Triton, bitsandbytes and -lcuda "
                "need it",
            ],
            remedy=remedy,
        )
    elif _cudnn_8(build, packages):
        yield error(
            "This torch's cuDNN 8 opens libcuda.so at the first convolution, and will not find it.",
            evidence=[f"{WSL_LIB}/libcuda.so exists, but the loader does not know it by that name"],
            remedy=remedy,
        )


@check("wsl.dead-export", advisory=True)
def dead_export(wsl: Wsl, exports: Exports, host: Host) -> Iterator[Finding]:
    """Lines copied from a guide often name a CUDA folder that was never installed."""
    dead = exports.dead()
    for file in dict.fromkeys(line.location.file for line, _ in dead):
        here = [(line, entry) for line, entry in dead if line.location.file == file]
        yield warning(
            "The shell profile exports CUDA folders that do not exist.",
            evidence=[
                f"line {line.location.line}: {line.variable} names {e.folder}" for line, e in here
            ],
            remedy="Take them out: torch does not need a toolkit on its path.",
            location=here[0][0].location,
            subject=file,
        )
    explained = {entry.folder for _, entry in dead}
    rest = [
        (name, e.folder) for name, e in exports.live if e.dead_cuda and e.folder not in explained
    ]
    if rest and not host.container:
        named = "; ".join(f"{name} names {folder}" for name, folder in rest)
        yield note(f"In this shell, {named}, which does not exist. No shell profile sets it.")
