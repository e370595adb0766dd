"""Decides which packages to install, from what the project declares and what its code imports."""

import re
from typing import Collection, Dict, Iterable, Optional, Set, Tuple

from envdoctor.clone.declared import Declared, address_of
from envdoctor.clone.imports import Imported
from envdoctor.knowledge.distributions import forks_of, not_on_an_index, providers_of
from envdoctor.model.findings import Location
from envdoctor.model.python import canonical_name
from envdoctor.model.record import Name, Record
from envdoctor.packages.limits import PART_OF_TORCH

PINS_IN_A_FREEZE = 30  # a longer list of exact versions describes its author's whole machine
# Backports that would hide Python's own modules, and the installers, which no job needs.
NEVER_WANTED = frozenset(
    ("argparse", "asyncio", "dataclasses", "enum34", "futures", "logging", "pathlib", "typing")
    + ("uuid", "pip", "uv", "conda", "poetry", "cudatoolkit")
)
# torch has these modules, but leaves it to the user to install what they need.
NEEDED_BY_TORCH = {"torch.utils.tensorboard": "tensorboard"}
DECORATION = re.compile(r"^(python|py|pytorch|torch)-?|-(python|py|pytorch|torch|cpu|gpu|binary)$")


class Need(Name):
    """How much a package is needed. A later member is needed more."""

    IF_REQUIRED = "if-required"  # its pin only counts if another package requires it
    IF_POSSIBLE = "if-possible"  # it is left out if it will not install
    ESSENTIAL = "essential"  # the job imports it


class Want(Record):
    """A package, with the versions that the project asks for."""

    name: str
    need: Need
    specifier: str = ""
    location: Optional[Location] = None  # None if no file of the project names it
    extras: Tuple[str, ...] = ()
    address: Optional[str] = None  # "" if it is from a folder, or from a URL that cannot be read
    NOT_SHOWN = ("address",)  # it may hold a login

    @property
    def exact(self) -> Optional[str]:
        """The one release or series that it names, without a label such as +cu113."""
        found = re.fullmatch(r"===?(\d[\w.!]*?)(\.\*|\+[\w.]+)?", self.specifier)
        return found[1] if found else None


Wants = Dict[str, Want]


def distribution_for(module: str, declared: Collection[str]) -> Optional[str]:
    """Return the package for a module. Only the project's files and envdoctor's table name one."""
    known = [canonical_name(name) for name in providers_of(module)]
    same = canonical_name(module.partition(".")[0])
    # A stranger's package has the name of some such modules, so a bare `clip` is not enough.
    plain = [] if known or not_on_an_index(module) else [same]
    alike = [name for name in declared if plain and DECORATION.sub("", name) == same]
    named = next((name for name in (*known, *plain, *alike) if name in declared), None)
    return named or next(iter(known), None)


def _declared(declared: Declared) -> Wants:
    """Return each package that a file names. A lock's version counts first, and a README's last."""
    wants: Wants = {}
    for each in (*declared.listed, *declared.locked, *declared.mentioned):
        if each.name not in wants:
            address = address_of(each) if each.from_url else None
            wants[each.name] = Want(
                each.name, Need.IF_REQUIRED, "", each.location, each.extras, address
            )
    optional = (each.replace(specifier=each.suggested) for each in declared.listed)
    for source in (declared.locked, declared.listed, declared.mentioned, tuple(optional)):
        pinned = {name for name, want in wants.items() if want.specifier}
        for each in source:
            want = wants[each.name]
            joins = source is declared.listed and not want.exact
            if each.specifier and each.name not in pinned and (joins or not want.specifier):
                specifier = ",".join(filter(None, (want.specifier, each.specifier)))
                wants[each.name] = want.replace(specifier=specifier, location=each.location)
    return wants


def _distributions(modules: Iterable[str], wants: Wants) -> Set[str]:
    addressed = {name for name, want in wants.items() if want.address is not None}
    found = set()
    for module in modules:
        top = canonical_name(module.partition(".")[0])
        found.add(top if top in addressed else distribution_for(module, wants))
        needed = NEEDED_BY_TORCH.get(module)
        found.add(needed and distribution_for(needed, wants))
    return set(filter(None, found))


def wants_of(declared: Declared, imported: Imported) -> Wants:
    """Return every package that may be installed, torch included."""
    wants = _declared(declared)
    needed = {each.name for each in declared.listed if each.needed}
    used = _distributions(imported.anywhere, wants).intersection(wants)
    exact = sum(each.needed and each.specifier.startswith("==") for each in declared.listed)
    possible = used & needed if exact >= PINS_IN_A_FREEZE else needed
    if not needed:  # then the README is the project's list
        possible = used.intersection(each.name for each in declared.mentioned)
    essential = _distributions(imported.libraries, wants) | {"torch"}
    if not imported.is_whole:
        essential |= used & possible
    twins = {fork for name in essential for fork in forks_of(name)} - essential
    for name in sorted(possible - twins | essential):
        need = Need.ESSENTIAL if name in essential else Need.IF_POSSIBLE
        wants[name] = wants.get(name, Want(name, need)).replace(need=need)
    return {
        name: want
        for name, want in wants.items()
        if name not in NEVER_WANTED | imported.own
        and (name == "torch" or not PART_OF_TORCH.fullmatch(name))
    }
