"""Reads the install lines of a README, and its list of requirements. Nothing in it is run."""

import re
from typing import Iterator, List

from envdoctor.formats.text import split_lines
from envdoctor.job.requirement_files.conda import from_conda
from envdoctor.job.requirement_files.entries import Entry
from envdoctor.job.requirement_files.pip import MAX_LINE

INSTALLS = re.compile(
    r"\b(?:(pip3?|uv) (?:install|add)|(?:conda|(?:micro)?mamba) (?:install|create)) "
)
ENDS_COMMAND = re.compile(r"`|&&|\|| #|; |</")
MENTION = re.compile(r"(?<![\w./=-])[A-Za-z][\w.-]{0,60}==\d[\w.+]{0,30}(?<!\.)")
ABOUT_REQUIREMENTS = re.compile(r"(?i)requirement|dependenc|pre-?requisite|packages|libraries")
# A line that holds only a name, or a name and its version: in a list, a table or a block of code.
LISTED = re.compile(
    r"(?:[-*+|]|\d{1,2}\.)? ?[`*]{0,2}([A-Za-z][\w.-]{0,60}(?<!\.))[`*]{0,2}"
    r"(?:[ :|(=<>~`]{1,9}v?\d[\w.+*,<>= ]{0,40}[)`]?)? ?\|?"
)
# The options that are followed by a value. pip's first four kinds say where packages come from.
SOURCES = ("-r", "--requirement", "-i", "--index-url", "--extra-index-url", "-f", "--find-links")
WITH_VALUE = (*SOURCES, "-c", "--channel", "-n", "--name", "-p", "--prefix", "--file", "--target")


def _commands(text: str) -> Iterator[Entry]:
    """Yield each line, joined to the following ones if it ends in a backslash."""
    first, held = 0, ""
    for number, line in enumerate([*split_lines(text), ""], 1):
        first, held = first or number, (held + line.strip())[:MAX_LINE]
        if held.endswith("\\"):
            held = held[:-1] + " "
        else:
            yield Entry(first, " ".join(held.split()))
            first, held = 0, ""


def _arguments(words: List[str], for_pip: bool) -> Iterator[str]:
    remaining = iter(word.strip("\"'") for word in words)
    for word in remaining:
        option, _, value = word.partition("=")
        if option in WITH_VALUE:
            value = value or next(remaining, "")
            if for_pip and option in SOURCES:
                yield f"{option} {value}"
        elif not word.startswith("-"):
            yield word if for_pip else from_conda(word) or ""


def readme_entries(text: str) -> Iterator[Entry]:
    """Yield the arguments of each install line, and each name==version in the prose."""
    for command in _commands(text):
        starts = list(INSTALLS.finditer(command.text))[:10]
        for start in starts:
            words = ENDS_COMMAND.split(command.text[start.end() :])[0].split()
            yield from (Entry(command.line, each) for each in _arguments(words, bool(start[1])))
        if not starts:
            yield from (Entry(command.line, each) for each in MENTION.findall(command.text))


def listed_names(text: str) -> Iterator[Entry]:
    """Yield the names that are listed under a heading such as Requirements.

    Their versions are left out, since such a list often means "or later".
    """
    is_listing, lines = False, list(_commands(text))
    for line, following in zip(lines, lines[1:]):
        is_underlined = bool(line.text) and following.text[:3] in ("---", "===")
        if line.text.startswith("#") or is_underlined:
            is_listing = bool(ABOUT_REQUIREMENTS.search(line.text))
        elif is_listing:
            found = LISTED.fullmatch(line.text)
            if found:
                yield Entry(line.line, found[1])
