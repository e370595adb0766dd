"""Describes a candidate as a Setup: its steps, and where it departs from the project's files."""

import functools
import os
from pathlib import Path
from typing import Dict, Iterator, List, Optional, Sequence

from envdoctor.apply.environments import python_in
from envdoctor.clone.candidates import TOOLS
from envdoctor.clone.declared import OWN_LOCK
from envdoctor.clone.handover import activation, lock_text
from envdoctor.clone.ideas import Candidate
from envdoctor.clone.installing import Installing, free_name
from envdoctor.clone.project import Project
from envdoctor.clone.releases import NEVER_BUILT, TORCHES
from envdoctor.clone.wants import Need, Want
from envdoctor.knowledge.torch_builds import label_in, other_pythons
from envdoctor.model.clone import Setup
from envdoctor.model.machine import UsableGpus
from envdoctor.model.plans import Handover, Step
from envdoctor.model.shell import hide_credentials

MOST_SHOWN = 12


def _shortened(lines: Sequence[str], rest: str) -> List[str]:
    more = len(lines) - MOST_SHOWN
    return [*lines[:MOST_SHOWN], rest.format(more)] if more > 1 else list(lines)


class Description:
    def __init__(self, project: Project, candidate: Candidate, is_proposal: bool) -> None:
        self._project, self._candidate, self._is_proposal = project, candidate, is_proposal
        self._versions = {name: each.version for name, each in candidate.releases.items()}
        installed = project.installed
        moved = (
            n for n, v in self._versions.items() if n in installed and installed[n].version != v
        )
        self._moved: Dict[str, str] = {name: installed[name].version for name in moved}

    @functools.cached_property
    def why_new(self) -> Optional[str]:
        project = self._project
        if project.why_not_examined:
            return project.why_not_examined
        if self._candidate.python != project.examined.release:
            return f"the examined one has Python {project.examined.release}"
        reasons = (project.why_it_must_stay(name, self._versions) for name in self._moved)
        reason = next(filter(None, reasons), None)
        return reason and f"the examined one would have to change, and {reason}"

    def _why_departed(self, want: Want) -> str:
        candidate, project = self._candidate, self._project
        if want.name in candidate.idea.unpinned:
            return "the job failed with the pinned version"
        if want.name not in TORCHES:
            return candidate.solution.reasons.get(want.name, "the pin cannot be met")
        if want.name != "torch":
            return f"it has to match torch {self._versions['torch']}"
        if other_pythons(want.specifier, candidate.python, project.host):
            return f"it has no wheel for Python {candidate.python}"
        has_gpu = project.facts.optional(UsableGpus) is not None
        return f"no build of it was found for this {'GPU and driver' if has_gpu else 'machine'}"

    def _departures(self) -> List[str]:
        broken = sorted(
            self._candidate.broken_pins, key=lambda want: (want.name != "torch", -want.need.rank)
        )
        lines = [
            f"{want.location} asks for {want.name}{want.specifier}, but "
            f"{self._why_departed(want)}. {want.name} {self._versions[want.name]} takes its place."
            for want in broken
        ]
        return _shortened(lines, "{} more pins are not kept.")

    def _builds(self) -> Iterator[str]:
        releases, solution = self._candidate.releases.values(), self._candidate.solution
        names = [each.name for each in releases if not each.has_wheel]
        if self._is_proposal and not self._project.settings.unsafe:
            names += [name for name in solution.only_source if name not in NEVER_BUILT]
        if names:
            yield (
                f"There is no wheel of {', '.join(names)}. Building one runs its code, in the "
                "sandbox and with the network open."
            )

    def sources(self) -> Iterator[str]:
        """Yield the addresses in the project's files that are, or may have to be, contacted."""
        candidate = self._candidate
        for want in candidate.wants.values():
            if want.address and want.need == Need.ESSENTIAL:
                yield (
                    f"{want.location} takes {want.name} from {hide_credentials(want.address)}. "
                    "Building it runs its code, in the sandbox and with the network open."
                )
        wanting = candidate.lacking or any(w.name != "torch" for w in candidate.broken_pins)
        if candidate.options or (self._is_proposal and wanting):
            for index in self._project.declared.indexes:
                yield (
                    f"{index.location} names the index {hide_credentials(index.url)}. Your own "
                    "lacks something that the job needs, so packages may come from there."
                )

    def _risks(self) -> Iterator[str]:
        if self._project.examined.torch_origin:
            yield "The project gets a torch of its own. Your present environment stays as it is."
        yield from self._departures()
        yield from self._builds()
        yield from self.sources()
        moved = [f"{name} {old}" for name, old in self._moved.items() if name not in TOOLS]
        if moved and not self.why_new:
            yield f"These are replaced, and kept for undo: {', '.join(moved)}."

    def _remarks(self) -> Iterator[str]:
        candidate, left_out = self._candidate, self._candidate.solution.left_out
        torch, pin = candidate.wheels[0], candidate.wants["torch"]
        if label_in(pin.specifier) not in ("", torch.variant) and pin not in candidate.broken_pins:
            yield (
                f"{pin.location} asks for torch{pin.specifier}. That build was not found for this "
                f"machine, so the same release is installed as {torch.version}."
            )
        for want in candidate.lacking:
            may_be_built = (
                want.name in candidate.solution.only_source and want.name not in NEVER_BUILT
            )
            if not (self._is_proposal and (want.address or may_be_built)):
                why = left_out.get(want.name, "it does not come from an index")
                yield f"The job imports {want.name}, but {why}."
        unused = [
            f"{name} is left out, because {left_out.get(name, 'it does not come from an index')}. "
            "The job does not import it."
            for name, want in candidate.wants.items()
            if want.need == Need.IF_POSSIBLE and name not in candidate.releases
        ]
        yield from _shortened(unused, "{} more such packages are left out.")
        for name in candidate.solution.without_extras:
            extras = ", ".join(candidate.wants[name].extras)
            yield f"{name} is installed without its extras ({extras}), which cannot be installed."
        said, unless = " ".join(self.sources()), "It is not used."
        if self._is_proposal and self._project.settings.unsafe:
            unless = "It is used only if your own turns out to lack something that the job needs."
        for index in self._project.declared.indexes:
            url = hide_credentials(index.url)
            if url not in said:
                yield f"{index.location} names the index {url}. {unless}"
        for path in candidate.idea.paths:
            yield f"The job imports from {path}, so that is put on the environment's path."

    def setup(self, built: Optional[Path]) -> Setup:
        project, candidate, folder = self._project, self._candidate, self._project.declared.folder
        installing = Installing(project, candidate, built)
        handover = Handover(
            project.target.python,
            packages=tuple(sorted(candidate.key)),
            lock_file=free_name(folder, *os.path.splitext(OWN_LOCK)),
            lock_text=functools.partial(lock_text, project, candidate, bool(self.why_new)),
        )
        steps: Sequence[Step]
        if self.why_new:
            new = free_name(folder, ".venv")
            steps = [installing.environment(new, fetches=True)]
            handover = handover.replace(
                python=python_in(new), activate=activation(new, project.host.shell)
            )
        else:
            steps = installing.into_examined()
        return Setup(
            str(candidate.python),
            self._versions["torch"],
            tuple(steps),
            handover,
            self.why_new,
            tuple(self._risks()),
            tuple(self._remarks()),
        )
