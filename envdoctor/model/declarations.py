"""The decorators through which a plug-in declares its facts, checks and fixes."""

import inspect
import re
import typing
from dataclasses import dataclass
from typing import Any, Callable, Iterable, NamedTuple, Optional, Tuple, Union

from envdoctor.model.findings import Finding
from envdoctor.model.plans import Plan


class Need(NamedTuple):
    """A fact that a function names in its signature."""

    fact: type
    optional: bool  # Optional[Fact] gets None where the fact is unknown or does not apply


@dataclass(frozen=True)
class Provider:
    fact: type
    function: Callable[..., Any]
    needs: Tuple[Need, ...]


@dataclass(frozen=True)
class Check:
    id: str
    function: Callable[..., Iterable[Finding]]
    needs: Tuple[Need, ...]
    symptom_of: Tuple[str, ...] = ()
    advisory: bool = False


@dataclass(frozen=True)
class Fix:
    ids: Tuple[str, ...]
    function: Callable[..., Optional[Plan]]
    needs: Tuple[Need, ...]


def _needs(function: Callable[..., Any], skip: int = 0) -> Tuple[Need, ...]:
    hints, needs = typing.get_type_hints(function), []
    for name in list(inspect.signature(function).parameters)[skip:]:
        options = typing.get_args(hints.get(name)) or (hints.get(name),)
        facts = [option for option in options if option is not type(None)]
        if len(facts) != 1 or not isinstance(facts[0], type):
            raise TypeError(f"{function.__name__}(): annotate {name} with the type of one fact")
        needs.append(Need(facts[0], len(options) > 1))
    return tuple(needs)


def fact(function: Callable[..., Any]) -> Provider:
    """Declare how the fact named by the return annotation is found out."""
    return Provider(typing.get_type_hints(function)["return"], function, _needs(function))


def check(
    id: str, *, symptom_of: Union[str, Iterable[str]] = (), advisory: bool = False
) -> Callable[[Callable[..., Iterable[Finding]]], Check]:
    """Declare a check that yields the findings of one id.

    symptom_of names ids or families whose errors explain this one. The verdict does not wait for
    an advisory check that could not be made.
    """
    if not re.fullmatch(r"[\w-]+\.[\w.-]+", id):
        raise ValueError(f"{id!r} is not a finding id such as family.what-is-wrong")
    causes = (symptom_of,) if isinstance(symptom_of, str) else tuple(symptom_of)
    return lambda function: Check(id, function, _needs(function), causes, advisory)


def fix(*ids: str) -> Callable[[Callable[..., Optional[Plan]]], Fix]:
    """Declare a fix: from a finding and facts to a plan, or to None if it has none to offer."""
    return lambda function: Fix(ids, function, _needs(function, skip=1))


def matches(id: str, patterns: Iterable[str]) -> bool:
    """Whether the id is one of the patterns, or of a family among them."""
    return any(id == pattern or id.startswith(pattern.rstrip(".") + ".") for pattern in patterns)
