"""The two halves of a set-up: a proposal that downloads nothing large, and then the search."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Callable, Iterator, Tuple, TypeVar

from envdoctor.apply.environments import MARK
from envdoctor.clone.candidates import Candidates
from envdoctor.clone.describing import Description
from envdoctor.clone.ideas import Candidate, Idea
from envdoctor.clone.project import Project
from envdoctor.clone.releases import NEVER_BUILT, TORCHES
from envdoctor.clone.search import Search
from envdoctor.clone.torches import Torches
from envdoctor.clone.wants import Need
from envdoctor.knowledge.torch_builds import accepts
from envdoctor.model.clone import ChooseTorch, Proposal, Setup, TrialEnd
from envdoctor.model.errors import Unknown
from envdoctor.packages.uv import BuildSandbox, direct_runner, uv_program, with_build_sandbox
from envdoctor.process.containment.trial import NoWallHolds
from envdoctor.process.scratch import scratch_folder

T = TypeVar("T")


def needs_only_torch(project: Project) -> bool:
    """Return whether installing torch into the examined environment is all that there is to do."""
    if project.why_not_examined or project.imported.paths:
        return False
    wants, installed = project.wants(project.examined.release).values(), project.installed
    others = (w for w in wants if w.need != Need.IF_REQUIRED and w.name not in TORCHES)
    return all(
        w.name in installed and accepts(w.specifier, installed[w.name].version) for w in others
    )


def has_no_environment(project: Project) -> bool:
    """Return whether this is a clone whose own torch or packages were never installed here."""
    if not (project.top / ".git").exists() or os.path.exists(Path(project.examined.prefix, MARK)):
        return False
    wants, installed = project.wants(project.examined.release), project.installed
    listed = (want for want in wants.values() if want.need == Need.ESSENTIAL and want.location)
    return any(want.name not in installed for want in listed) or (
        "torch" in installed and not accepts(wants["torch"].specifier, installed["torch"].version)
    )


def _with_candidates(
    project: Project, torches: Torches, builds: bool, work: Callable[[Candidates], T]
) -> T:
    """Call work with the indexes. Source archives count with builds, if a sandbox holds."""
    with scratch_folder() as folder:
        candidates = Candidates(project, torches, folder)

        def building(sandbox: BuildSandbox) -> T:
            candidates.sandbox = sandbox
            return work(candidates)

        if builds:
            with contextlib.suppress(NoWallHolds):
                target = project.target.replace(cwd=str(folder))
                return with_build_sandbox(project.settings, target, building)
        candidates.sandbox = None
        return work(candidates)


def _first(project: Project, torches: Torches, candidates: Candidates) -> Candidate:
    found = candidates.nearest(Idea(project.written, paths=project.imported.paths), True)
    if not found:
        problem = torches.index_problem
        also = f". torch's own index could not be read ({problem})" if problem else ""
        raise Unknown(f"no torch was found that suits this machine and this project{also}")
    return found


def _beside_the_cache(seconds: float) -> str:
    """Return the folder around uv's cache, or "" if the temporary directory will do.

    On another disk than the cache's, each trial would have to copy torch, and not link it.
    """
    with scratch_folder() as folder:
        said = direct_runner(folder, seconds)([uv_program(), "cache", "dir", "--color=never"], {})
    cache = os.fsdecode(said.output).strip()
    with contextlib.suppress(OSError):
        if not said.failure and os.path.isabs(cache):
            os.makedirs(cache, exist_ok=True)
            around = os.path.dirname(os.path.realpath(cache))
            disks = [os.stat(each).st_dev for each in (cache, around, tempfile.gettempdir())]
            if disks[0] == disks[1] != disks[2] and os.access(around, os.W_OK):
                return around
    return ""


def _consent(project: Project, first: Candidate) -> Tuple[bool, bool]:
    """Return whether builds, and the project's addresses, are allowed once the plan is agreed to.

    A plan that names either is unsafe, so whoever agrees to it has agreed to them.
    """
    names_sources = any(Description(project, first, is_proposal=True).sources())
    names_builds = any(name not in NEVER_BUILT for name in first.solution.only_source)
    by_address = any(want.address for want in first.lacking)
    unsafe = project.settings.unsafe
    return unsafe or names_builds or by_address, unsafe or names_sources


def propose(project: Project, choose: ChooseTorch) -> Proposal:
    """Return the first environment to try. No address in the project's files is contacted."""
    project.show("Reading what the project needs")
    torches, unsafe = Torches(project, choose), project.settings.unsafe
    first = _with_candidates(project, torches, unsafe, lambda each: _first(project, torches, each))
    description = Description(project, first, is_proposal=True)
    if description.why_new and not os.access(project.declared.folder, os.W_OK):
        raise Unknown(f"{description.why_new}, and {project.declared.folder} is not writable")
    builds, addresses = _consent(project, first)

    @contextlib.contextmanager
    def search(tell: Callable[[str], None]) -> Iterator[Setup]:
        def work(candidates: Candidates) -> Setup:
            candidates.uses_named_indexes = addresses
            searching = Search(project, candidates, folder, tell)
            best = searching.run(_first(project, torches, candidates))
            built = searching.workbench.builder.wheels_for(best.candidate)
            setup = Description(project, best.candidate, False).setup(built)
            imports_work = best.end.rank > TrialEnd.UNTRIED.rank
            handover = setup.handover.replace(imports_work=imports_work)
            return setup.replace(end=best.end, trials=searching.count, handover=handover)

        with scratch_folder(_beside_the_cache(project.settings.timeout)) as folder:
            yield _with_candidates(project, torches, builds, work)

    return Proposal(description.setup(None), search)
