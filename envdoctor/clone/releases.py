"""Asks uv for a whole set of releases, and builds the wheels that no index has."""

import os
import re
from datetime import date
from pathlib import Path
from typing import Any, Dict, Iterable, Mapping, Optional, Sequence, Tuple

import tomlkit

from envdoctor.formats.text import parse_toml, read_text
from envdoctor.knowledge.torch_builds import COMPANIONS
from envdoctor.model.errors import Unknown
from envdoctor.model.python import canonical_name, packages_in
from envdoctor.model.record import Record
from envdoctor.model.shell import hide_credentials
from envdoctor.packages.index import ONLY_SOURCE, Index
from envdoctor.plugin.debug_log import debug
from envdoctor.probes.wheel_index import local_path

# These are compiled for minutes, or need a toolchain or torch itself, so only their wheels count.
NEVER_BUILT = (
    *("numpy", "scipy", "pandas", "matplotlib", "scikit-learn", "scikit-image", "pillow", "h5py"),
    *("opencv-python", "opencv-python-headless", "opencv-contrib-python", "grpcio", "pyarrow"),
    *("tokenizers", "safetensors", "sentencepiece", "tiktoken", "spacy", "thinc", "blis", "numba"),
    *("llvmlite", "onnx", "lxml", "av", "pyzmq", "statsmodels", "gensim", "pydantic-core", "cmake"),
    *("contourpy", "kiwisolver", "pywavelets", "cryptography", "hf-xet", "rpds-py", "pybullet"),
    *("torch", "torchvision", "torchaudio", "xformers", "flash-attn"),
)
TORCHES = ("torch", *COMPANIONS)
BY_ADDRESS = re.compile(r"\S+ @ (?!\S+\.whl(#|$))")  # a repository or an archive
# A build that asked for torch would download it again, and probably another release of it.
NO_TORCH = "torch==0"
# What a release requires, by its name and version, where uv is not to find that out by itself.
Metadata = Mapping[Tuple[str, str], Tuple[str, ...]]


class Release(Record):
    """One package of a solution."""

    name: str
    version: str
    has_wheel: bool = True
    url: str = ""  # of its file
    size: Optional[int] = None
    day: Optional[date] = None  # when it was published. Some mirrors do not say
    address: str = ""  # where it is taken from, if its name and version do not find it
    is_isolated: bool = True  # False if it was built among the other packages, which it needs
    NOT_SHOWN = ("url", "address")  # they may hold a login

    def is_built_as(self, wheel: Path) -> bool:
        name, version, *_ = (*wheel.name.split("-"), "")
        return canonical_name(name) == self.name and version == self.version

    @property
    def requirement(self) -> str:
        if self.address:
            return f"{self.name} @ {self.address}"
        # With ==, a labelled build of torch among the user's own files would do as well.
        return f"{self.name}{'===' if self.name in TORCHES else '=='}{self.version}"


class Answer(Record):
    """The releases that uv chose, or else its reason why there are none."""

    releases: Optional[Mapping[str, Release]]
    refusal: str = ""


class Releases(Index):
    """The index, for one Python and through one runner."""

    def _release(self, package: Mapping[str, Any]) -> Release:
        wheels = package.get("wheels")
        file = wheels[-1] if wheels else package.get("sdist") or package.get("archive") or {}
        path = file.get("path") and Path(os.path.abspath(self._folder / file["path"]))
        url = file.get("url") or (path.as_uri() if path else "")
        local, moment = local_path(url), file.get("upload-time")
        size = local.stat().st_size if local and local.is_file() else file.get("size")
        has_wheel = url.partition("#")[0].partition("?")[0].endswith(".whl")
        version = package.get("version", "0")
        return Release(package["name"], version, has_wheel, url, size, moment and moment.date())

    def _assume(self, metadata: Metadata) -> None:
        rows = [
            {"name": name, "version": version, "requires-dist": list(requirements)}
            for (name, version), requirements in metadata.items()
        ]
        text = tomlkit.dumps({"dependency-metadata": rows} if rows else {})
        (self._folder / "uv.toml").write_text(text, encoding="utf-8")

    def answer(
        self,
        wanted: Iterable[str],
        limits: Iterable[str],
        options: Sequence[str],
        metadata: Metadata,
    ) -> Answer:
        self._assume(metadata)
        output = self._folder / "pylock.toml"
        output.unlink(missing_ok=True)  # uv would prefer the versions in it
        theirs = map(read_text, self._settings.constraint_files)
        files = (self._file(wanted), "--constraint", self._file([*limits, *theirs]))
        options = (*options, "--build-constraint", self._file([NO_TORCH]))
        if self._ask("compile", *files, "--output-file", output.name, *options) is None:
            debug(hide_credentials(self.refusal.rpartition("error: ")[2][:600]))
            return Answer(None, self.refusal)
        packages = parse_toml(read_text(output)).get("packages", ())
        return Answer({each["name"]: self._release(each) for each in packages})

    def _build(
        self, release: Release, options: Sequence[str], cache: Path, python: str = ""
    ) -> Optional[Path]:
        self._assume({})
        self.refusal, target = "", str(self._folder / str(next(self._numbers)))
        options = (*options, "--no-deps", "--target", target, "--cache-dir", str(cache))
        try:
            said = self._ask("install", *options, release.requirement, python=python)
        except Unknown:  # it ran out of time, or its repository cannot be reached
            return None
        if said is None:
            debug(hide_credentials(self.refusal[-1500:]))
            return None
        # The version of what comes from an address may not have been known before.
        installed = packages_in(target, os.listdir(target))
        made = next((release.replace(version=each.version) for each in installed), release)
        tags = ("-none-", f"-{self._interpreter.abi}", "-abi3-")
        cached = filter(made.is_built_as, cache.glob("sdists-*/**/*.whl"))
        return next((path for path in cached if any(tag in path.name for tag in tags)), None)

    def build(self, release: Release, options: Sequence[str]) -> Optional[Path]:
        """Return the wheel, if the release can be built. The runner must be the sandbox's."""
        without_torch = ("--build-constraint", self._file([NO_TORCH]))
        return self._build(release, (*options, *without_torch), self._folder / "cache")

    def build_in(self, python: str, release: Release, options: Sequence[str]) -> Optional[Path]:
        """Build with the packages of this Python. A cached wheel might be for another torch."""
        cache = self._folder / str(next(self._numbers))
        return self._build(release, (*options, "--no-build-isolation"), cache, python)


class Catalogue:
    """Asks each question once, and in the sandbox only if a source archive may matter."""

    def __init__(
        self,
        wheels: Releases,
        sources: Optional[Releases],
        answers: Dict[Tuple[object, ...], Answer],
        metadata: Metadata,
    ) -> None:
        """sources is None if nothing may be built. answers holds those given for this Python."""
        self._wheels, self._sources, self._answers = wheels, sources, answers
        self._metadata = metadata

    def _from(
        self, index: Releases, wanted: Sequence[str], limits: Sequence[str], options: Sequence[str]
    ) -> Answer:
        metadata = self._metadata if index is self._sources else {}
        key = (index is self._sources, *map(tuple, (wanted, limits, options, metadata.items())))
        if key not in self._answers:
            self._answers[key] = index.answer(wanted, limits, options, metadata)
        return self._answers[key]

    def of_wheels(self, wanted: Sequence[str], *options: str) -> Answer:
        return self._from(self._wheels, wanted, (), options)

    def answer(
        self, wanted: Sequence[str], limits: Sequence[str], options: Sequence[str]
    ) -> Answer:
        if not self._sources:
            return self._from(self._wheels, wanted, limits, options)
        if not any(map(BY_ADDRESS.match, wanted)):
            first = self._from(self._wheels, wanted, limits, options)
            lacking = re.findall(ONLY_SOURCE, first.refusal)
            may_build = any(
                n not in NEVER_BUILT and f"--only-binary={n}" not in options for n in lacking
            )
            # A solution of wheels is not final: uv may have gone back years to avoid one archive.
            if first.releases is None and not may_build:
                return first
        return self._from(self._sources, wanted, limits, options)
