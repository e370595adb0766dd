"""Adds the main guard around the work, leaving outside it what workers need."""

import ast
import itertools
from typing import List, Sequence, Set

from envdoctor.knowledge.python_scopes import is_main_guard
from envdoctor.model.job import JobSource
from envdoctor.model.text import Files
from envdoctor.plugin import Finding, Plan, Unknown, fix, safe

from .source import Source
from .top_level import DEFINITIONS, DRAWS, IMPORTS, SEEDS, WRITES, TopLevel, binds, is_constant


def _needed(
    script: TopLevel, before: Sequence[ast.stmt], worker_globals: Set[str]
) -> Set[ast.stmt]:
    """What a worker must run again on import, to have what a forked one would inherit."""
    names = worker_globals | script.imported | script.defined.keys()
    kept: Set[ast.stmt] = set()
    while True:
        # Every draw before a kept one must be made again, for that one to come out the same.
        draws = [s.lineno for s in kept if script.does(s, DRAWS) and not script.does(s, SEEDS)]
        more = {
            statement
            for statement in set(before) - kept
            if script.changes(statement) & names
            or (statement.lineno < max(draws, default=0) and binds(statement))
        }
        if not more:
            return kept
        kept |= more
        names = names.union(*map(script.uses, more))


def _refuse_what_repeats_badly(script: TopLevel, kept: Sequence[ast.stmt]) -> None:
    seeded = False
    for statement in kept:
        seeded = seeded or script.does(statement, SEEDS)
        needed = f"workers need line {statement.lineno}"
        if script.does(statement, WRITES):
            raise Unknown(f"{needed}, which would write again in each")
        if script.does(statement, DRAWS) and not seeded:
            raise Unknown(f"{needed}, which would draw other random values in each")


def _guarded(script: TopLevel, first: int, worker_globals: Set[str]) -> List[ast.stmt]:
    start = max(i for i, statement in enumerate(script.body) if statement.lineno <= first)
    before = script.body[:start]
    kept = _needed(script, before, worker_globals)
    _refuse_what_repeats_badly(script, [statement for statement in before if statement in kept])
    guarded: List[ast.stmt] = []
    for previous, statement in zip([None, *before], before):
        # A constant can stand anywhere, so it opens no guard of its own.
        if statement not in kept and (previous in guarded or not is_constant(statement)):
            guarded.append(statement)
    for statement in script.body[start:]:
        lacking = set().union(*map(binds, guarded))
        if isinstance(statement, (*DEFINITIONS, *IMPORTS)) and not script.uses(statement) & lacking:
            continue
        for name in sorted(script.changes(statement) & worker_globals - script.imported):
            raise Unknown(
                f"workers read {name}, which line {statement.lineno} changes during the work"
            )
        guarded.append(statement)
    return [statement for statement in guarded if not is_main_guard(statement)]


@fix("workers.no-main-guard")
def add_main_guard(finding: Finding, job: JobSource, files: Files) -> Plan:
    (found,) = job.here.unguarded
    source = Source(found.path, files.read(found.path))
    script = TopLevel(source)
    guarded = _guarded(script, found.block_line, {*job.here.worker_globals, *script.for_workers()})
    in_strings = source.lines_inside_strings()
    for is_work, group in itertools.groupby(script.body, guarded.__contains__):
        run = list(group)
        if not is_work:
            continue
        first, last = source.first_line(run[0]), run[-1].end_lineno or 0
        if any(
            s not in run and s.lineno <= last and (s.end_lineno or 0) >= first for s in script.body
        ):
            raise Unknown(f"line {first} or {last} holds several statements")
        at = source.line_start(first)
        source.edits.append((at, at, f'if __name__ == "__main__":{source.newline}'))
        for line in range(first, last + 1):
            if source.lines[line - 1].strip() and line not in in_strings:
                source.edits.append(
                    (source.line_start(line), source.line_start(line), source.indent)
                )
    return safe(
        "Put the work under a main guard, and leave what workers need outside it.", source.step()
    )
