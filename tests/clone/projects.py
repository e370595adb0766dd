"""Makes a small project, and runs `fix` on it."""

import os
import subprocess
from pathlib import Path

from tests.support.helpers import (
    envdoctor,
    write,
)

# The torch on this index is a few lines, so the checks that would use it are left out.
CHECKS = ("--only", "torch.missing", "--only", "packages.missing", "--only", "job")
CHECKS += ("--only", "packages.incompatible", "--gpus", "0")
APPLY = ("--apply", "--yes", "--no-bench")


def project(script, day="2024-12-01", **files):
    for name, text in {"train.py": script, **files}.items():
        write(name.replace("_txt", ".txt").replace("_md", ".md"), text)
    dated = {"GIT_COMMITTER_DATE": f"{day}T12:00:00Z"}
    who = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    for words in (("init",), ("add", "."), (*who, "commit", "-m", "all")):
        subprocess.run(
            ["git", *words], env={**os.environ, **dated}, capture_output=True, check=True
        )


def fix(python, *options, arguments=()):
    job = ("python", "train.py", *arguments)
    return envdoctor("fix", *CHECKS, "--python", python, *options, "--", *job)


def locked(name="requirements.lock"):
    return [line for line in Path(name).read_text().splitlines() if not line.startswith("#")]


def cautions(result):
    return "\n".join(result.json["fixes"][0]["cautions"])
