"""Takes a training command apart."""

import os
import re
import shlex
from dataclasses import replace
from typing import Dict, Optional, Sequence, Tuple

from envdoctor.model.errors import UsageError
from envdoctor.model.job import Launch

MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "accelerate.commands.launch": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
}
PROCESS_OPTIONS = ("nproc_per_node", "nproc", "num_processes", "num_gpus")
# Every other option of these launchers takes a value.
SWITCHES = re.compile(
    r"m|q|module|standalone|no_\w+|use_\w+|run_path|virtual_local_rank|quiet|cpu|multi_gpu|tpu|"
    r"tpu_cluster|tpu_use_sudo|debug|same_network|downcast_bf16|enable_\w+|dynamo_use_\w+|fp16|"
    r"fp8_use_autocast_during_eval|force_multi|save_pid|elastic_training|bind_cores_to_rank"
)


def _whole(text: Optional[str]) -> Optional[int]:
    return int(text) if text and re.fullmatch(r"[0-9]{1,6}", text) else None


def _entry(launch: Launch, at: int, as_module: bool) -> Launch:
    if at >= len(launch.words):
        raise UsageError("the training command names no script")
    name, arguments = launch.words[at], launch.words[at + 1 :]
    if as_module:
        return replace(launch, module=name, arguments=arguments)
    if not os.path.exists(name):
        raise UsageError(f"the script {name} does not exist in {os.getcwd()}")
    return replace(launch, script=name, arguments=arguments)


def _launcher(launch: Launch, at: int) -> Launch:
    words = launch.words
    options: Dict[str, Tuple[str, int]] = {}
    while at < len(words) and words[at].startswith("-"):
        flag, equals, value = words[at].partition("=")
        name = flag.lstrip("-").replace("-", "_")
        if name and not equals and not SWITCHES.fullmatch(name) and at + 1 < len(words):
            at += 1
            value = words[at]
        options[name] = value, at
        at += 1
    if "no_python" in options:
        return replace(launch, launcher="unknown")
    text, word = next((options[name] for name in PROCESS_OPTIONS if name in options), (None, None))
    processes = _whole(text)
    machines = _whole(options.get("num_machines", ("1",))[0]) or 1
    if processes and machines > 1:  # accelerate counts the processes of all machines
        processes, word = max(1, processes // machines), None
    launch = replace(launch, processes=processes, processes_word=word, cpu="cpu" in options)
    return _entry(launch, at, "m" in options or "module" in options)


def _python(launch: Launch, at: int) -> Launch:
    words = launch.words
    while at < len(words) and words[at].startswith("-"):
        short = re.fullmatch(r"-[bBdEiIOPqsSuvx]*([cmWX])(.*)", words[at])
        if short and short[1] == "c":
            return replace(launch, launcher="unknown")
        if short and short[1] == "m":
            at += 0 if short[2] else 1
            launch = _entry(launch, at, as_module=True)
            module = short[2] or words[at]
            if module in MODULES:
                return _launcher(replace(launch, launcher=MODULES[module], module=None), at + 1)
            return replace(launch, module=module)
        at += 2 if short and not short[2] else 1
    return _entry(launch, at, as_module=False)


def split_command(command: str) -> Tuple[str, ...]:
    try:
        return tuple(shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command))
    except ValueError as error:
        raise UsageError(f"the training command cannot be read: {error}") from error


def parse_launch(command: Sequence[str]) -> Launch:
    words = tuple(command)
    if len(words) == 1 and " " in words[0] and not os.path.exists(words[0]):
        words = split_command(words[0])  # the whole command was quoted
    env, at = {}, 0
    while at < len(words) and re.match(r"[A-Za-z_]\w*=", words[at]):
        name, _, env[name] = words[at].partition("=")
        at += 1
    if at == len(words):
        raise UsageError("the training command names no program")
    program = re.sub(r"\.exe$", "", os.path.basename(words[at]).lower())
    launch = Launch(words, "python", words[at], env=env)
    if program.endswith(".py"):
        return _entry(replace(launch, program=None), at, as_module=False)
    if re.fullmatch(r"python[\d.]*[tw]?|py", program):
        return _python(launch, at + 1)
    if program in ("torchrun", "deepspeed"):
        return _launcher(replace(launch, launcher=program), at + 1)
    if program == "accelerate-launch" or (program, words[at + 1 : at + 2]) == (
        "accelerate",
        ("launch",),
    ):
        return _launcher(replace(launch, launcher="accelerate"), at + 1 + (program == "accelerate"))
    return Launch(words, "unknown", env=env)


def import_root(launch: Launch, cwd: str) -> str:
    """The folder that Python puts first on sys.path for this job."""
    if not launch.script:
        return cwd
    path = os.path.realpath(os.path.join(cwd, launch.script))
    return path if os.path.isdir(path) else os.path.dirname(path)
