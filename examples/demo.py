"""Watch a fault be found, fixed and undone, on a copy of train.py. Needs torch, and no GPU."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

JOB = "--gpus 0 -- python train.py"
STEPS = [
    ("The script fails.", "python train.py", 1),
    ("envdoctor names the cause.", f"envdoctor check {JOB}", 1),
    ("It repairs the script, and trains a model.", f"envdoctor fix --apply --yes {JOB}", 0),
    ("Now the script runs.", "python train.py", 0),
    ("The change can be taken back.", "envdoctor undo", 0),
]


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(Path(__file__).with_name("train.py"), folder)
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        env = {**os.environ, "PATH": path, "XDG_STATE_HOME": os.path.join(folder, "state")}
        for story, command, expected in STEPS:
            print(f"\n# {story}\n$ {command}", flush=True)
            program, *arguments = command.split()
            argv = [sys.executable, *(["-m", program] if program != "python" else []), *arguments]
            if subprocess.run(argv, cwd=folder, env=env).returncode != expected:
                print("That did not go as the example expects.", file=sys.stderr)
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
