"""Run a command on a simulated machine. docs/testing.md describes the machine file."""

from __future__ import annotations

import argparse
import ctypes
import fcntl
import glob
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path
from typing import Any, Iterable

from contents import CACHE, PYTHON, WSL_LIB, Device, Link, Tree, environment, machine_files
from machine_file import Machine, RigError, load

RIG_FAILED = 125

# The host's own GPU software and platform markers, which no simulated machine inherits.
HIDDEN_FILES = [
    "/usr/local/cuda*",
    "/opt/cuda*",
    "/opt/rocm*",
    "/usr/lib/wsl",
    "/usr/lib/cuda",
    "/usr/lib/nvidia*",
    "/usr/lib*/libcuda*",
    "/usr/lib/*/libcuda*",
    "/usr/lib*/libnvidia*",
    "/usr/lib/*/libnvidia*",
    "/usr/lib*/libnccl*",
    "/usr/lib/*/libnccl*",
    "/etc/ld.so.conf.d/*cuda*",
    "/etc/ld.so.conf.d/*nvidia*",
    "/etc/ld.so.conf.d/*wsl*",
    "/etc/profile.d/*cuda*",
    "/etc/wsl.conf",
    "/home/user",
]
HIDDEN_PROGRAMS = [
    "nvcc",
    "nvidia-*",
    "nvlink",
    "ptxas",
    "fatbinary",
    "cudafe++",
    "bin2c",
    "__nvcc*",
]
NOT_INHERITED = {"boot", "dev", "lost+found", "media", "mnt", "proc", "run", "sys"}


CLONE_NEWNS, CLONE_NEWPID, PR_SET_PDEATHSIG = 0x20000, 0x20000000, 1
MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE, MNT_DETACH = 1, 32, 4096, 16384, 1 << 18, 2
libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *args: Any) -> None:
    encoded = (arg if isinstance(arg, int) else os.fsencode(arg) for arg in args)
    if getattr(libc, function)(*encoded):
        raise RigError(f"{function}{tuple(map(str, args))}: {os.strerror(ctypes.get_errno())}")


def under(root: Path, path: str | Path) -> Path:
    return root / Path(path).relative_to("/")


def directory(path: Path) -> Path:
    path.mkdir(parents=True, exist_ok=True)
    return path


def bind(source: str | Path, target: Path, *, writable: bool = False) -> None:
    call("mount", source, target, "", MS_BIND, "")
    if not writable:
        call("mount", "", target, "", MS_BIND | MS_REMOUNT | MS_RDONLY, "")


def overlay(root: Path, folders: list[Path], layers: list[Path], upper: Path, work: Path) -> None:
    """Show each host folder under root, beneath the layers, with writes going to upper."""
    for number, folder in enumerate(folders):
        lower = ":".join(map(str, [*(directory(under(x, folder)) for x in layers), folder]))
        top = directory(under(upper, folder))
        top.chmod(stat.S_IMODE(folder.stat().st_mode) | 0o055)
        options = f"lowerdir={lower},upperdir={top},workdir={directory(work / str(number))}"
        options += ",redirect_dir=on,index=off,metacopy=off"
        call("mount", "overlay", directory(under(root, folder)), "overlay", 0, options)


def host_folders(wanted: Iterable[Path]) -> list[Path]:
    """The host's top-level folders, and any wanted folder that those do not show."""
    entries = (p for p in Path("/").iterdir() if p.name not in NOT_INHERITED)
    folders = sorted(p for p in entries if not p.is_symlink() and p.is_dir())
    for path in sorted(wanted):
        mount = next(p for p in (path, *path.parents) if os.path.ismount(p))
        shown = (f for f in folders if f in (path, *path.parents) and f not in mount.parents)
        if path != Path("/") and not any(shown):
            folders.append(path)
    return folders


def hide(layer: Path, removed: Iterable[str]) -> None:
    """Fill the layer with whiteouts."""
    folders = filter(os.path.isabs, os.get_exec_path())
    programs = [f"{glob.escape(folder)}/{name}" for folder in folders for name in HIDDEN_PROGRAMS]
    found = (
        Path(p) for pattern in (*HIDDEN_FILES, *programs, *removed) for p in glob.glob(pattern)
    )
    paths = {path.parent.resolve() / path.name for path in found}
    for path in paths:
        if paths.isdisjoint(path.parents):
            directory(under(layer, path).parent)
            os.mknod(under(layer, path), stat.S_IFCHR, 0)


def write(tree: Tree) -> None:
    for name, content in tree.items():
        path = Path(name)
        if os.path.lexists(path):
            path.unlink()
        if content is None:
            continue
        directory(path.parent)
        if isinstance(content, Link):
            path.symlink_to(content.target)
        elif isinstance(content, Device):
            os.mknod(path, stat.S_IFCHR, os.makedev(1, 3))
            path.chmod(0o666)
        else:
            data = content.encode() if isinstance(content, str) else content
            path.write_bytes(data)
            path.chmod(0o755 if data.startswith((b"#!", b"\x7fELF")) else 0o644)


def provision(root: Path, tree: Tree) -> None:
    """Write the tree and its ld.so.cache from inside root, where no symlink leads to the host."""
    host = os.open("/", os.O_RDONLY)
    os.chroot(root)
    os.chdir("/")
    write(tree)
    directory(Path("/home/user")).chmod(0o777)  # for whichever user the command becomes
    subprocess.run(["/sbin/ldconfig", "-X"], check=True, capture_output=True)
    os.fchdir(host)
    os.chroot(".")
    os.close(host)


def mount_kernel_files(root: Path, staging: Path, shm_mib: int) -> None:
    for name in ("null", "zero", "full", "random", "urandom", "tty"):
        os.mknod(directory(root / "dev") / name, stat.S_IFCHR, os.stat(f"/dev/{name}").st_rdev)
        (root / "dev" / name).chmod(0o666)
    links = {"fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}
    for name, target in {**links, "ptmx": "pts/ptmx"}.items():
        (root / "dev" / name).symlink_to(target)
    call("mount", "devpts", directory(root / "dev/pts"), "devpts", 0, "newinstance,ptmxmode=666")
    call("mount", "shm", directory(root / "dev/shm"), "tmpfs", 0, f"size={shm_mib}m")
    bind("/sys/devices/system", directory(root / "sys/devices/system"))

    proc = root / "proc"
    shutil.move(str(proc), staging)
    call("mount", "proc", directory(proc), "proc", 0, "")
    bind(proc / "sys", proc / "sys")
    for file in staging.rglob("*"):
        original = proc / file.relative_to(staging)
        if file.is_file() and original.exists():
            bind(file, original)
    bind(directory(staging / "driver"), proc / "driver")


def start_gpu_processes(machine: Machine, folder: Path) -> None:
    """Give each process that NVML lists an idle counterpart with that id and name."""
    last_pid, sleep = Path("/proc/sys/kernel/ns_last_pid"), shutil.which("sleep") or "/bin/sleep"
    names = {p["pid"]: p["name"] for gpu in machine["gpus"] for p in gpu["processes"]}
    for pid, name in names.items() if last_pid.exists() else ():
        program = directory(folder / str(pid)) / Path(name).name
        program.symlink_to(sleep)
        last_pid.write_text(str(pid - 1))
        os.posix_spawn(program, [name, "infinity"], {}, setsid=True)


def boot(machine: Machine, tree: Tree, args: argparse.Namespace) -> None:
    """Assemble the machine's file system and enter it."""
    cwd, umask = Path.cwd(), os.umask(0o022)
    call("mount", "", "/", "", MS_REC | MS_PRIVATE, "")
    folders = host_folders([cwd, PYTHON.parent.parent, *args.overlay])
    scratch = directory(CACHE / "boot")
    call("mount", "rig", scratch, "tmpfs", 0, "mode=755")
    root, hidden, installed = (directory(scratch / n) for n in ("root", "hidden", "installed"))
    call("mount", "rootfs", root, "tmpfs", 0, "mode=755")
    for link in filter(Path.is_symlink, Path("/").iterdir()):
        under(root, link).symlink_to(os.readlink(link))
    directory(root / "run")

    hide(hidden, (glob.escape(name) for name, content in tree.items() if content is None))
    overlay(root, folders, [hidden], installed, scratch / "installing")
    provision(root, tree)
    for folder in reversed(folders):
        call("umount2", under(root, folder), MNT_DETACH)
    state = args.state or scratch
    overlay(root, folders, [installed, hidden], state / "changes", state / "work")

    mount_kernel_files(root, scratch / "proc", machine["shm_mib"])
    if machine["wsl"]:
        bind(under(installed, WSL_LIB), under(root, WSL_LIB))
    for folder in args.share:
        bind(folder, directory(under(root, folder)), writable=True)
    start_gpu_processes(machine, scratch / "processes")
    os.chroot(root)
    os.chdir(cwd)
    os.umask(umask)


def supervise(pid: int) -> int:
    """Wait for the child as a shell does. Ctrl-C reaches it through the process group."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, _: os.kill(pid, number))
    while True:
        child, status = os.wait()
        if child == pid:
            return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def simulate(args: argparse.Namespace, command: list[str]) -> int:
    machine = load(args.machine)
    if os.geteuid():
        raise RigError("needs root, to mount file systems in a private namespace")
    CACHE.mkdir(mode=0o700, exist_ok=True)
    if CACHE.lstat().st_uid:
        raise RigError(f"{CACHE} belongs to another user")
    if args.state:  # commands that share a state take turns
        fcntl.flock(os.open(directory(args.state), os.O_RDONLY), fcntl.LOCK_EX)
    tree, env = machine_files(machine), environment(machine)
    # Process 1 drops signals that it has no handler for, so it inherits one.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    call("unshare", CLONE_NEWPID)
    init = os.fork()
    if init:
        return supervise(init)
    # This is process 1 of the machine: when it ends, so does everything started there.
    call("prctl", PR_SET_PDEATHSIG, signal.SIGKILL)
    call("unshare", CLONE_NEWNS)
    boot(machine, tree, args)
    try:
        process = subprocess.Popen(command, env=env)
    except OSError as error:
        print(f"simulate: {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    return supervise(process.pid)


def main(argv: list[str]) -> int:
    def resolved(name: str) -> Path:
        return Path(name).resolve()

    usage = "%(prog)s [--state DIR] [--overlay DIR] [--share DIR] MACHINE.json -- CMD..."
    parser = argparse.ArgumentParser(usage=usage, description=__doc__)
    folder: dict[str, Any] = {"type": resolved, "metavar": "DIR"}
    folders = {**folder, "action": "append", "default": []}
    parser.add_argument("machine", type=Path, metavar="MACHINE.json")
    parser.add_argument("--state", **folder, help="keep the machine's changes in DIR/changes")
    parser.add_argument("--overlay", **folders, help="show DIR, whatever file system it is on")
    parser.add_argument("--share", **folders, help="let writes to DIR reach the host")
    split = argv.index("--") if "--" in argv else len(argv)
    args, command = parser.parse_args(argv[:split]), argv[split + 1 :]
    if not command:
        parser.error("give a command after --")
    for path in (*args.overlay, *args.share):
        if not path.is_dir():
            parser.error(f"{path} is not a directory")
    try:
        return simulate(args, command)
    except (RigError, OSError, ValueError, subprocess.CalledProcessError) as error:
        print(f"simulate: {error}", file=sys.stderr)
        return RIG_FAILED


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
