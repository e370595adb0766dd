"""Goes through a value as pickle would, looking for what it cannot name."""

import ast
from dataclasses import replace
from typing import TYPE_CHECKING, Dict, Iterator, Optional, Set, Tuple, Union

from envdoctor.job.values import (
    Call,
    Choice,
    Class,
    Collection,
    Function,
    Method,
    Object,
    Value,
)
from envdoctor.knowledge.python_scopes import free_names
from envdoctor.model.job import Handover, Span, Unpicklable

if TYPE_CHECKING:
    from envdoctor.job.reader import Reader

Definition = Union[Function, Class]
HANDLES = ("open file", "generator", "threading.", "sqlite3.", "socket.", "h5py.", "lmdb.")


def _unnameable(value: Definition) -> bool:
    """pickle sends a function or a class as its name, which the worker must be able to import."""
    return "<" in value.name or value.guarded


def _captures(value: Definition) -> Dict[str, Value]:
    captured = {}
    for name in sorted(free_names(value.node)):
        holder = value.scope.holder(name)
        if (
            holder is not None
            and holder is not value.scope.module.names
            and holder[name] is not value
        ):
            captured[name] = holder[name]
    return captured


def _parts(reader: "Reader", value: Value) -> Iterator[Tuple[str, Value]]:
    """What goes along with a value, each with the step of the route that leads to it."""
    if isinstance(value, Choice):
        yield from (("", option) for option in value.options)
    elif isinstance(value, Collection):
        yield from ((f"[{key!r}]", item) for key, item in value.items.items())
    elif isinstance(value, Method) and isinstance(value.function, Function):
        yield ".__self__", value.receiver
    elif isinstance(value, (Function, Class)) and _unnameable(value):
        yield from ((f" -> {name}", item) for name, item in _captures(value).items())
        if isinstance(value, Class):
            yield from ((" -> base", base) for base in value.bases)
    elif isinstance(value, Object):
        cls, objects = value.cls, reader.objects
        if cls and (objects.defined(cls, "__reduce__") or objects.defined(cls, "__reduce_ex__")):
            return
        if cls:
            yield "", cls
        if cls and objects.defined(cls, "__getstate__"):
            yield ".__getstate__()", reader.call(objects.attribute(value, "__getstate__"), Call())
        else:
            yield from ((f".{key}", item) for key, item in list(value.attrs.items()))


def _walk(
    reader: "Reader", route: str, value: Value, seen: Set[Value], sure: bool = True
) -> Iterator[Tuple[str, Value, bool]]:
    if value in seen:
        return
    seen.add(value)
    reader.state.step()
    yield route, value, sure
    for step, part in list(_parts(reader, value)):
        yield from _walk(reader, route + step, part, seen, sure and not isinstance(value, Choice))


def _obstacle(reader: "Reader", value: Definition) -> Optional[str]:
    """Something that the function would have to take along, and that cannot be pickled either."""
    module_names = value.scope.module.names
    carried = {name: module_names[name] for name in free_names(value.node) if name in module_names}
    carried.update(getattr(value, "defaults", {}), **_captures(value))
    for name, captured in sorted(carried.items()):
        for route, part, _ in _walk(reader, name, captured, {value}):
            if isinstance(part, Object) and part.kind.startswith(HANDLES):
                return f"{route} ({part.kind})"
    return None


def unpicklable_in(
    reader: "Reader", sent: Dict[str, Value], handover: Handover
) -> Iterator[Unpicklable]:
    seen: Set[Value] = set()
    for name, root in sent.items():
        for route, value, sure in _walk(reader, name, root, seen):
            if not isinstance(value, (Function, Class)) or not _unnameable(value):
                continue
            node, module = value.node, value.scope.module
            kinds = {ast.Lambda: "lambda", ast.ClassDef: "class"}
            maybe = handover.condition or (None if sure else f"{route} is this one")
            yield Unpicklable(
                kind=kinds.get(type(node), "function"),
                name=value.name,
                span=Span(module.path, node.lineno, node.col_offset),
                location=reader.state.locate(module.path, node.lineno),
                first_line=module.lines[node.lineno - 1]
                .encode()[node.col_offset :]
                .decode()
                .strip(),
                route=route,
                handover=replace(handover, condition=maybe),
                captures=tuple(_captures(value)),
                holders=tuple(
                    name
                    for name, held in _captures(value).items()
                    if any(part is value for _, part, _ in _walk(reader, name, held, set()))
                ),
                obstacle=_obstacle(reader, value),
            )
