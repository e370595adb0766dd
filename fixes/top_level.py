"""What each top-level statement of a script uses, changes and does."""

import ast
import re
from typing import Dict, Iterable, Iterator, List, Set

from envdoctor.knowledge.python_scopes import (
    SCOPES,
    declared,
    free_names,
    header,
    local_names,
    names_bound_by,
    nodes_of,
    own_nodes,
)

from .source import Source

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
FETCHES = {"__getitem__", "__iter__", "__call__"}
IMPORTS = (ast.Import, ast.ImportFrom)
# Each is matched against the start of a call as it is written.
WRITES = re.compile(
    r"[\w.]*(save\w*|dump|write\w*|mkdir|makedirs|remove|unlink|rmtree|rename|system|to_csv|Writer)\("
    r"""|[\w.]*open\(.*["'][wax][bt+]*["']"""
)
DRAWS = re.compile(
    r"([\w.]*\.)?(rand\w*|random\.\w+|normal_?|uniform_?|shuffle|sample|choice|permutation|"
    r"default_rng|uuid4|time|now|nn\.[A-Z]\w*)\("
)
SEEDS = re.compile(r"[\w.]*(seed\w*|default_rng|RandomState|Random)\(\w")
FOR_THE_PARENT = re.compile(
    r"print\(|[\w.]*\b(set_start_method|freeze_support|gate|init_process_group)\(|"
    r"(logging|logger|wandb)\.|[\w.]*\b(cudnn|backends|cuda)\."
)


def _root(node: ast.AST) -> str:
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", "")


def _alterations(nodes: Iterable[ast.AST]) -> Iterator[ast.expr]:
    """Targets such as a.b and a[b], and calls that are made for their effect."""
    for node in nodes:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            yield node.value
        elif isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(
            node.ctx, ast.Load
        ):
            yield node


def binds(statement: ast.stmt) -> Set[str]:
    return {name for node in nodes_of([statement]) for name in names_bound_by(node)}


def is_constant(statement: ast.stmt) -> bool:
    active = (ast.Call, ast.Name, ast.Attribute, ast.Subscript)
    loads = (n for n in ast.walk(statement) if not isinstance(getattr(n, "ctx", None), ast.Store))
    simple = isinstance(statement, (ast.Assign, ast.AnnAssign, ast.Expr))
    return simple and not any(isinstance(node, active) for node in loads)


class TopLevel:
    def __init__(self, source: Source) -> None:
        self.source, self.body = source, source.tree.body
        self.defined: Dict[str, ast.stmt] = {
            s.name: s for s in self.body if isinstance(s, DEFINITIONS)
        }
        imports = (node for node in nodes_of(list(self.body)) if isinstance(node, IMPORTS))
        self.imported = {name for node in imports for name in names_bound_by(node)}

    def _named(self, statement: ast.stmt) -> Set[str]:
        parts: List[ast.AST] = [statement]
        if isinstance(statement, DEFINITIONS):
            parts = header(statement) + list(
                statement.body if isinstance(statement, ast.ClassDef) else ()
            )
        nodes = list(nodes_of(parts))
        inline = (n for n in nodes if isinstance(n, SCOPES) and not isinstance(n, DEFINITIONS))
        return {n.id for n in nodes if isinstance(n, ast.Name)}.union(*map(free_names, inline))

    def uses(self, statement: ast.stmt) -> Set[str]:
        """The names that running it can need, through the functions that it calls too."""
        return self._reach(self._named(statement))

    def _reach(self, names: Set[str]) -> Set[str]:
        pending = list(names & self.defined.keys())
        while pending:
            fresh = free_names(self.defined[pending.pop()]) - names
            names |= fresh
            pending += fresh & self.defined.keys()
        return names

    def for_workers(self) -> Set[str]:
        """What datasets, transforms and callbacks use, in case a library takes them to workers."""
        keywords = (n for n in ast.walk(self.source.tree) if isinstance(n, ast.keyword))
        callbacks = {
            getattr(k.value, "id", "")
            for k in keywords
            if str(k.arg).endswith(("_fn", "collator", "transform"))
        }
        sent = (
            node
            for name, node in self.defined.items()
            if name in callbacks or (isinstance(node, ast.ClassDef) and local_names(node) & FETCHES)
        )
        return self._reach(set().union(*map(free_names, sent)))

    def _called(self, statement: ast.stmt) -> List[ast.AST]:
        """The script's functions, and constructors, that it can run."""
        found: List[ast.AST] = []
        for node in (self.defined[name] for name in self.uses(statement) & self.defined.keys()):
            members = node.body if isinstance(node, ast.ClassDef) else ()
            found += (
                [m for m in members if getattr(m, "name", "") == "__init__"] if members else [node]
            )
        return found

    def changes(self, statement: ast.stmt) -> Set[str]:
        """The names whose values it may change."""
        names = binds(statement)
        for function in self._called(statement):
            altered = [
                node for node in _alterations(own_nodes(function)) if not self.is_for_parent(node)
            ]
            inside = {name for node in altered for name in self._reached_by(node)}
            names |= declared(function, ast.Global) | (inside & free_names(function))
        for node in _alterations(nodes_of([statement])):
            names |= set() if self.is_for_parent(node) else self._reached_by(node)
        return names

    def _reached_by(self, alteration: ast.expr) -> Set[str]:
        """What is altered, and for a call what it is handed."""
        handed = getattr(alteration, "args", ())
        names = {_root(alteration), *(node.id for node in handed if isinstance(node, ast.Name))}
        return {name for name in names if not isinstance(self.defined.get(name), ast.FunctionDef)}

    def is_for_parent(self, node: ast.expr) -> bool:
        text = self.source.of(node)
        return bool(FOR_THE_PARENT.match(text) or WRITES.match(text))

    def does(self, statement: ast.stmt, pattern: "re.Pattern[str]") -> bool:
        if isinstance(statement, DEFINITIONS):
            return False
        nodes = [*ast.walk(statement), *(n for f in self._called(statement) for n in own_nodes(f))]
        return any(pattern.match(self.source.of(n)) for n in nodes if isinstance(n, ast.Call))
