"""Scores `envdoctor fix --apply --rehearse --unsafe` on a folder of clones. See README.md."""

import argparse
import json
import os
import re
import resource
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from uv import find_uv_bin

ENVDOCTOR = [sys.executable, "-m", "envdoctor"]
GOALS = {"imports": 0.85, "steps": 0.70, "seconds": 300}


def clone_of(case, clones):
    owner, _, name = case["repo"].rpartition("/")
    places = (clones / f"{owner}+{name}", clones / owner / name, clones / name)
    return next(filter(Path.is_dir, places), None)


def listing(*folders):
    files = (path for folder in folders for path in folder.rglob("*"))
    return {(path, path.is_file() and path.stat().st_size) for path in files}


def cpu_seconds():
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


class Run:
    """One case, in a copy of its clone, with an empty environment that is active."""

    def __init__(self, case, clone, folder, options):
        self.case, self.options = case, options
        self.project, self.empty = folder / "project", folder / "empty"
        shutil.copytree(clone, self.project, symlinks=True)
        self.cwd = self.project / case.get("cwd", ".")
        self.env = {**os.environ, "XDG_STATE_HOME": str(folder / "state"), "MPLBACKEND": "Agg"}
        self.env.update(PYTHONUNBUFFERED="1", PYTHONDONTWRITEBYTECODE="1")
        self.uv("venv", "--no-project", "--python", options.python, self.empty).check_returncode()
        self.python = self.empty / "bin/python"
        self.seconds = self.cpu = 0.0
        self.log = ""

    def call(self, *argv, **more):
        words = list(map(str, argv))
        return subprocess.run(
            words, cwd=self.cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, **more
        )

    def uv(self, *arguments):
        return self.call(find_uv_bin(), *arguments, env=self.env)

    def activated(self, python):
        path = os.pathsep.join((str(Path(python).parent), self.env["PATH"]))
        return {**self.env, "PATH": path, "VIRTUAL_ENV": str(Path(python).parent.parent)}

    def fix(self):
        flags = ["--apply", "--rehearse", "--unsafe", "--yes", "--format", "json"]
        flags += ["--gpus", self.options.gpus, "--timeout", self.options.timeout]
        flags += ["--no-bench"] if self.options.no_bench else []
        command = shlex.split(self.case["command"])
        began, cpu = time.monotonic(), cpu_seconds()
        done = self.call(*ENVDOCTOR, "fix", *flags, "--", *command, env=self.activated(self.python))
        self.seconds += time.monotonic() - began
        self.cpu += cpu_seconds() - cpu
        self.log += done.stderr + done.stdout
        report = json.loads(done.stdout or "{}")
        self.python = report.get("python", self.python)
        return report

    def succeeds(self, line, sign=None):
        """Run a command without envdoctor. With a sign, stop it once it has printed that."""
        with tempfile.NamedTemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                [*shlex.split(self.options.wrapper), "sh", "-c", line],
                cwd=self.cwd,
                env=self.activated(self.python),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            due, ended, said = time.monotonic() + 5 * self.options.timeout, False, ""
            while not ended and time.monotonic() < due and not (sign and re.search(sign, said)):
                time.sleep(0.2)
                ended = process.poll() is not None
                said = Path(output.name).read_text(errors="replace")
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            self.log += f"\n$ {line}\n{said[-2000:]}"
            status = process.wait()
            return bool(re.search(sign, said)) if sign else status == 0

    def lock_installs(self, lock_file):
        """Return whether uv can install the lock file into another empty environment."""
        other = self.empty.with_name("other")
        self.uv("venv", "--no-project", "--python", self.python, other)
        install = ("pip", "install", "--dry-run", "--python", other, "-r", lock_file)
        done = self.uv(*install, "--directory", Path(lock_file).parent)
        self.log += f"\n$ uv pip install -r {lock_file}\n{done.stderr}" if done.returncode else ""
        return done.returncode == 0

    def score(self):
        case, before = self.case, listing(self.project, self.empty)
        first = report = self.fix()
        made = listing(self.project, self.empty) - before
        if case.get("prepare"):  # as a user supplies the data that the report asks for
            self.succeeds(case["prepare"])
            report = self.fix()
        imports = self.succeeds(case["probe"])
        can_step = case["reaches"] == "step"
        steps = self.succeeds(case["command"], case["step_sign"]) if can_step else None
        ready = report.get("verdict") == "ready"
        trains = steps if can_step else ready and self.succeeds(case["command"])
        lock = bool(first.get("lock_file")) and self.lock_installs(first["lock_file"])
        undos = [self.call(*ENVDOCTOR, "undo", env=self.env) for _ in range(2)]
        left = made & listing(self.project, self.empty)
        self.log += f"\n$ envdoctor undo\n{undos[0].stdout[-2000:]}\nLeft: {sorted(left)[:10]}"
        return {
            "repo": case["repo"],
            "verdict": report.get("verdict", "crashed"),
            "imports": imports,
            "step": steps,
            "falsely_ready": ready and not (imports and trains),
            "lock": lock,
            "undone": not left and not any(each.returncode for each in undos),
            "seconds": round(self.seconds),
            "cpu_seconds": round(self.cpu),
        }


def summary(rows):
    """Return the lines of the result, and whether it meets the goals."""
    steps = [row["step"] for row in rows if row["step"] is not None]
    imports, false = (sum(row[key] for row in rows) for key in ("imports", "falsely_ready"))
    seconds, cpu = (statistics.median(r[key] for r in rows) for key in ("seconds", "cpu_seconds"))
    lines = [
        f"Through their imports: {imports} of {len(rows)}",
        f"A real step, of those that need no download: {sum(steps)} of {len(steps)}",
        f"Called ready, and are not: {false}",
        f"A lock file that uv accepts: {sum(row['lock'] for row in rows)}",
        f"Undone exactly: {sum(row['undone'] for row in rows)}",
        f"Median time: {seconds:.0f} s, and {cpu:.0f} s of CPU",
    ]
    enough = imports >= GOALS["imports"] * len(rows) and sum(steps) >= GOALS["steps"] * len(steps)
    return lines, enough and not false and seconds < GOALS["seconds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=Path, help="a folder with OWNER+NAME, OWNER/NAME or NAME")
    parser.add_argument("--cases", type=Path, default=Path(__file__).with_name("cases.json"))
    parser.add_argument("--only", action="append", help="a part of a repository's name")
    parser.add_argument("--python", default=sys.executable, help="for the empty environment")
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=60)
    parser.add_argument("--no-bench", action="store_true", help="leave out fix's closing benchmark")
    parser.add_argument("--wrapper", default="", help="a sandbox for the project's own commands")
    parser.add_argument("--logs", type=Path, help="a folder for each case's output")
    options, rows = parser.parse_args(), []
    for case in json.loads(options.cases.read_text()):
        clone = clone_of(case, options.clones)
        if not clone or not any(part in case["repo"] for part in options.only or [""]):
            continue
        with tempfile.TemporaryDirectory() as folder:
            run = Run(case, clone, Path(folder), options)
            rows.append(run.score())
        print(json.dumps(rows[-1]), flush=True)
        if options.logs:
            options.logs.mkdir(parents=True, exist_ok=True)
            (options.logs / f"{case['repo'].replace('/', '+')}.txt").write_text(run.log)
    if not rows:
        parser.error(f"{options.clones} has no clone of any of these cases")
    lines, passed = summary(rows)
    print("\n".join(lines))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
