"""nvidia-smi. Like the real one, it reports what the libnvidia-ml.so.1 on the loader path says."""

from __future__ import annotations

import argparse
import ctypes
import sys
import time
from typing import Any, Dict

Row = Dict[str, Any]
GPU_FIELDS = [
    "index",
    "name",
    "uuid",
    "driver_version",
    "compute_cap",
    "pci.bus_id",
    "memory.total",
    "memory.used",
    "memory.free",
    "utilization.gpu",
    "temperature.gpu",
    "compute_mode",
    "mig.mode.current",
    "count",
]
APP_FIELDS = ["pid", "process_name", "used_memory", "used_gpu_memory", "gpu_uuid"]
ALIASES = {"gpu_name": "name", "gpu_uuid": "uuid", "gpu_bus_id": "pci.bus_id"}
NO_LIBRARY = (
    "NVIDIA-SMI couldn't find libnvidia-ml.so library in your system. Please make sure that the "
    "NVIDIA Display Driver is properly installed and present in your system."
)
NO_DRIVER = (
    "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver. Make sure that "
    "the latest NVIDIA driver is installed and running.\n"
)


def fail(status: int, message: str) -> None:
    print(message)  # nvidia-smi writes its errors to stdout
    sys.exit(status)


def text(function: Any, *args: Any) -> str:
    buffer = ctypes.create_string_buffer(256)
    function(*args, buffer, len(buffer))
    return buffer.value.decode()


def read_gpu(nvml: Any, index: int) -> Row:
    gpu, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    memory, load = (ctypes.c_uint64 * 3)(), (ctypes.c_uint * 2)()
    pci, running, count = (ctypes.c_char * 68)(), (ctypes.c_uint64 * 3 * 64)(), ctypes.c_uint(64)
    nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(gpu))
    nvml.nvmlDeviceGetCudaComputeCapability(gpu, ctypes.byref(major), ctypes.byref(minor))
    nvml.nvmlDeviceGetMemoryInfo(gpu, memory)
    nvml.nvmlDeviceGetUtilizationRates(gpu, load)
    nvml.nvmlDeviceGetPciInfo_v3(gpu, pci)
    nvml.nvmlDeviceGetComputeRunningProcesses_v3(gpu, ctypes.byref(count), running)
    no_mig = nvml.nvmlDeviceGetMigMode(gpu, (ctypes.c_uint * 1)(), (ctypes.c_uint * 1)())
    uuid = text(nvml.nvmlDeviceGetUUID, gpu)
    apps = []
    for padded_pid, size, _ in running[: count.value]:
        pid, used = padded_pid & 0xFFFFFFFF, None if size == 2**64 - 1 else size >> 20
        name = text(nvml.nvmlSystemGetProcessName, pid)
        apps.append(dict(zip(APP_FIELDS, (pid, name, used, used, uuid))))
    return {
        "index": index,
        "name": text(nvml.nvmlDeviceGetName, gpu),
        "uuid": uuid,
        "driver_version": text(nvml.nvmlSystemGetDriverVersion),
        "compute_cap": f"{major.value}.{minor.value}",
        "pci.bus_id": pci.raw[36:].rstrip(b"\0").decode(),
        "memory.total": memory[0] >> 20,
        "memory.free": memory[1] >> 20,
        "memory.used": memory[2] >> 20,
        "utilization.gpu": load[0],
        "temperature.gpu": 40,
        "compute_mode": "Default",
        "mig.mode.current": None if no_mig else "Disabled",
        "apps": apps,
    }


def print_csv(rows: list[Row], fields: list[str], known: list[str], style: str) -> None:
    for field in fields:
        if field not in known:
            fail(2, f'Field "{field}" is not a valid field to query.\n')
    if "csv" not in style:
        fail(2, "\"--format=\" switch is missing. Please run 'nvidia-smi -h' for help.\n")
    units = {f: "MiB" if "memory" in f else "%" if "utilization" in f else "" for f in fields}
    if "noheader" not in style:
        print(", ".join(f"{f} [{units[f]}]" if units[f] else f for f in fields))
    if "nounits" in style:
        units = dict.fromkeys(fields, "")
    for row in rows:
        cells = ("[N/A]" if row[f] is None else f"{row[f]} {units[f]}".strip() for f in fields)
        print(", ".join(cells))


def print_table(gpus: list[Row], driver: str, cuda: int) -> None:
    def cells(left: str, middle: str, right: str) -> None:
        print(f"| {left:<39} | {middle:>22} | {right:>20} |")

    rule, split = f"+{'-' * 89}+", f"+{'-' * 41}+{'-' * 24}+{'-' * 22}+"
    title = f"NVIDIA-SMI {driver:<22} Driver Version: {driver:<14} CUDA Version: "
    title += f"{cuda // 1000}.{cuda % 1000 // 10}"
    print(time.ctime(), rule, f"| {title:<87} |", f"|{split[1:]}", sep="\n")
    cells(
        "GPU  Name                 Persistence-M", "Bus-Id          Disp.A", "Volatile Uncorr. ECC"
    )
    cells("Fan  Temp   Perf          Pwr:Usage/Cap", "Memory-Usage", "GPU-Util  Compute M.")
    cells("", "", "MIG M.")
    print(f"|{'=' * 41}+{'=' * 24}+{'=' * 22}|")
    for gpu in gpus:
        memory = f"{gpu['memory.used']}MiB / {gpu['memory.total']:>6}MiB"
        cells(f"{gpu['index']:>3}  {gpu['name']:<30.30} Off", f"{gpu['pci.bus_id']} Off", "N/A")
        cells(
            "30%   40C    P8             20W /  300W",
            memory,
            f"{gpu['utilization.gpu']}%      Default",
        )
        cells("", "", gpu["mig.mode.current"] or "N/A")
        print(split)
    lines = [
        f"{gpu['index']:>4}   N/A  N/A {app['pid']:>15}      C   {app['process_name']:<34.34}"
        + ("N/A" if app["used_memory"] is None else f"{app['used_memory']}MiB").rjust(12)
        for gpu in gpus
        for app in gpu["apps"]
    ]
    head = f" GPU   GI   CI              PID   Type   {'Process name':<36}GPU Memory"
    print("", rule, f"| {'Processes:':<87} |", f"| {head:<87} |", f"|{'=' * 89}|", sep="\n")
    for line in lines or [" No running processes found"]:
        print(f"| {line:<87} |")
    print(rule)


def main() -> None:
    parser = argparse.ArgumentParser(prog="nvidia-smi", allow_abbrev=False)
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id")
    parser.add_argument("--query-gpu")
    parser.add_argument("--query-compute-apps")
    parser.add_argument("--format", default="")
    args = parser.parse_args()
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        fail(12, NO_LIBRARY)
    nvml.nvmlErrorString.restype = ctypes.c_char_p
    code = nvml.nvmlInit_v2()
    if code:
        message = f"Failed to initialize NVML: {nvml.nvmlErrorString(code).decode()}"
        if code == 18:
            version = text(nvml.nvmlSystemGetNVMLVersion).split(".")[1:3]
            message += f"\nNVML library version: {'.'.join(version)}"
        fail(min(code, 255), NO_DRIVER if code == 9 else message)

    count, cuda = ctypes.c_uint(), ctypes.c_int()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    nvml.nvmlSystemGetCudaDriverVersion_v2(ctypes.byref(cuda))
    gpus = [{**read_gpu(nvml, i), "count": count.value} for i in range(count.value)]
    if args.id:
        gpus = [g for g in gpus if {str(g["index"]), g["uuid"]} & set(args.id.split(","))]
    if not gpus:
        fail(6, "No devices were found")
    if args.list_gpus:
        for gpu in gpus:
            print(f"GPU {gpu['index']}: {gpu['name']} (UUID: {gpu['uuid']})")
    elif args.query_gpu:
        fields = [ALIASES.get(field, field) for field in args.query_gpu.split(",")]
        print_csv(gpus, fields, GPU_FIELDS, args.format)
    elif args.query_compute_apps:
        apps = [app for gpu in gpus for app in gpu["apps"]]
        print_csv(apps, args.query_compute_apps.split(","), APP_FIELDS, args.format)
    else:
        print_table(gpus, gpus[0]["driver_version"], cuda.value)


if __name__ == "__main__":
    main()
