"""A scratch environment and a local index of small packages, for testing the search."""

import io
import json
import os
import sys
import tarfile
import zipfile
from pathlib import Path

from tests.support.helpers import envdoctor, fingerprint, make_venv, run, site_of, write
from tests.support.wheels import publish

BACKEND = """
import os, shutil

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    open({marker!r}, "w").close()
    (name,) = (name for name in os.listdir() if name.endswith(".whl"))
    shutil.copy(name, wheel_directory)
    return name
"""
PYPROJECT = '[build-system]\nrequires = {}\nbuild-backend = "backend"\nbackend-path = ["."]\n'


class Shelf:
    """The index is named only in pip's settings, as most users' mirrors are."""

    def __init__(self, folder, monkeypatch):
        self.index, self.venv = folder / "simple", make_venv(folder / "venv")
        self.index.mkdir()
        self.site, self.python = site_of(self.venv), self.venv / "bin/python"
        self.marker = folder / "built"
        monkeypatch.setenv("PIP_INDEX_URL", self.index.as_uri())

    def release(self, name, version, code="", *requirements, module=None, date=None):
        files = code if isinstance(code, dict) else {f"{module or name}/__init__.py": code}
        publish(self.index, name, version, files, *requirements)
        if date:
            dates = self.index / name / "dates.json"
            known = json.loads(dates.read_text()) if dates.exists() else {}
            dates.write_text(json.dumps({**known, self._wheel(name, version).name: date}))
            links = (
                f'<a href="{file}" data-upload-time="{day}T00:00:00Z">{file}</a>'
                for file, day in json.loads(dates.read_text()).items()
            )
            (self.index / name / "index.html").write_text("<!DOCTYPE html>\n" + "\n".join(links))

    def source_release(self, name, version, code, *requirements, setup="", builds_with=()):
        """Publish only a source archive, whose build runs setup and writes the marker file."""
        self.release(name, version, code, *requirements)
        wheel = self._wheel(name, version)
        files = {
            wheel.name: wheel.read_bytes(),
            "backend.py": (setup + BACKEND.format(marker=str(self.marker))).encode(),
            "pyproject.toml": PYPROJECT.format(list(builds_with)).encode(),
        }
        wheel.unlink()
        with tarfile.open(self.index / name / f"{name}-{version}.tar.gz", "w:gz") as archive:
            for path, data in files.items():
                entry = tarfile.TarInfo(f"{name}-{version}/{path}")
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
        archives = [*(self.index / name).glob("*.whl"), *(self.index / name).glob("*.tar.gz")]
        links = (f'<a href="{path.name}">{path.name}</a>' for path in archives)
        (self.index / name / "index.html").write_text("<!DOCTYPE html>\n" + "\n".join(links))

    def _wheel(self, name, version):
        return self.index / name / f"{name.replace('-', '_')}-{version}-py3-none-any.whl"

    def install(self, *releases):
        for release in releases:
            with zipfile.ZipFile(self._wheel(*release.split("=="))) as wheel:
                wheel.extractall(self.site)

    def add_torch(self):
        """Let the environment use the tests' own torch, which comes after its other packages."""
        (self.site / "torch.pth").write_text(str(site_of(sys.prefix)))

    def versions(self):
        records = (path.stem.rsplit("-", 1) for path in self.site.glob("*.dist-info"))
        return {name.replace("_", "-"): version for name, version in records}

    def files(self):
        return fingerprint(self.venv)

    def command(self, command, *options, script=None, **more):
        if script:
            write("train.py", script)
        chosen = ("--only", "packages", "--only", "job", "--gpus", "0", "--python", self.python)
        return envdoctor(command, *chosen, *options, "--", "python", "train.py", **more)

    def fix(self, script, *options):
        return self.command("fix", "--apply", "--yes", "--no-bench", *options, script=script)

    def plan(self, script, *options):
        return self.command("fix", *options, script=script).json["fixes"][0]

    def runs(self):
        env = {"PYTHONDONTWRITEBYTECODE": "1"}
        return run(self.python, Path(os.getcwd(), "train.py"), env=env).status == 0
