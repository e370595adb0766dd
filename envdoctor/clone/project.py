"""All that is known of the project and the machine before any index is asked."""

import functools
import os
import sys
from datetime import date
from pathlib import Path
from typing import Dict, Optional, Tuple

from envdoctor.clone.declared import Declared, declared_for
from envdoctor.clone.eras import YEAR, date_of_torch
from envdoctor.clone.imports import Imported, ImportFinder
from envdoctor.clone.pythons import Pythons
from envdoctor.clone.releases import Answer
from envdoctor.clone.wants import Wants, wants_of
from envdoctor.job.requirements import folders_upwards
from envdoctor.model.job import Launch, SourceReading
from envdoctor.model.machine import Host
from envdoctor.model.python import Interpreter, Packages
from envdoctor.model.settings import ProgressLine, Settings, Target
from envdoctor.model.units import MajorMinor
from envdoctor.packages.cure import date_of_project
from envdoctor.packages.index_settings import index_settings
from envdoctor.packages.installed import Installed
from envdoctor.plugin.debug_log import debug
from envdoctor.plugin.facts import Facts
from envdoctor.probes.conda_records import conda_records
from envdoctor.probes.installer import wheel_installer

CODE = (":/*.py", ":/*requirement*.txt", ":/*.toml", ":/*environment*.y*ml")  # as git names files


class Project:
    def __init__(self, facts: Facts) -> None:
        self.facts, self.settings, self.target = facts, facts.get(Settings), facts.get(Target)
        self.launch, self.host = facts.get(Launch), facts.get(Host)
        self.examined, self.packages = facts.get(Interpreter), facts.get(Packages)
        self.installed = Installed.of(self.packages.installed.values(), self.examined)
        self.top = folders_upwards(self.launch, self.target)[-1]
        self.pythons, self.finder = Pythons(self.examined, self.target), ImportFinder(facts)
        self.index_settings = index_settings(self.examined.prefix, os.environ)
        self.answers: Dict[MajorMinor, Dict[Tuple[object, ...], Answer]] = {}  # of the indexes
        self._declared: Dict[MajorMinor, Declared] = {}

    def show(self, text: str) -> None:
        debug(text)
        (self.facts.at_hand(ProgressLine) or ProgressLine()).show(text)

    def declared_on(self, python: MajorMinor) -> Declared:
        """Return what the files say for this Python, on which their markers may depend."""
        if python not in self._declared:
            interpreter = self.examined.replace(version=f"{python}.99")
            self._declared[python] = declared_for(self.launch, self.target, interpreter)
        return self._declared[python]

    @property
    def declared(self) -> Declared:
        return self.declared_on(self.examined.release)

    @functools.cached_property
    def imported(self) -> Imported:
        from_index = (
            each.name for each in self.declared.listed if each.needed and not each.from_url
        )
        return self.finder.find(str(self.top), frozenset(from_index))

    def wants(self, python: MajorMinor) -> Wants:
        return wants_of(self.declared_on(python), self.imported)

    @functools.cached_property
    def written(self) -> date:
        """A first guess at when the project last worked: its last change, unless torch is older."""
        committed = date_of_project(self.target, *CODE)
        if committed:
            day = date.fromisoformat(committed[:10])
        else:  # an archive from GitHub gives each file the date of the commit
            script = Path(self.target.cwd, self.launch.script or "")
            day = date.fromtimestamp(script.stat().st_mtime)
        pinned = date_of_torch(self.wants(self.examined.release)["torch"].exact or "")
        day = max(pinned, min(day, pinned + YEAR)) if pinned else day
        return min(day, date.today())

    @property
    def lacks_an_input(self) -> bool:
        source = self.facts.optional(SourceReading)
        return bool(source and source.lacks_an_input)

    @functools.cached_property
    def why_not_examined(self) -> Optional[str]:
        """Why nothing may be installed into the examined environment, or None if it may."""
        prefix = self.examined.prefix
        if self.examined.torch_origin:
            return "no versions were found that work with the examined one and its torch"
        of_conda = os.path.isdir(os.path.join(prefix, "conda-meta"))
        if of_conda and {"conda", "mamba"} & conda_records(prefix).keys():
            return "the examined Python is conda's base environment"
        if not of_conda and not self.examined.virtual:
            return "the examined Python is the system's"
        installer = wheel_installer(self.examined, self.target, self.packages, "torch")
        if installer.pixi_manifest or not os.access(self.examined.site, os.W_OK):
            return installer.obstacle
        return None

    def why_it_must_stay(self, name: str, versions: Dict[str, str]) -> Optional[str]:
        """Return why an installed package may not get its version among these, or None."""
        old = self.installed[name]
        if os.path.realpath(old.folder) != os.path.realpath(self.examined.site):
            return None  # the new one only hides it
        if os.path.realpath(sys.prefix) == os.path.realpath(self.examined.prefix):
            return None if name in ("setuptools", "wheel") else "envdoctor itself runs in it"
        if not old.from_index or not old.files or old.by_conda:
            return f"its {name} is not envdoctor's to replace"
        user = next((d for d in self.installed.dependents_of(name) if d.name not in versions), None)
        return f"its {user.name} uses {name} {old.version}" if user else None
