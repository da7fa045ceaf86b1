"""Markdown formatting that escapes user-supplied text, so that it is never interpreted as markup."""

import re
from collections.abc import Iterable, Sequence

_AUTOLINK_PATTERN = re.compile(r"(?<=@)|(?<=#)(?=\d)|(?<=:)(?=//)|(?<=\bwww)(?=\.)")
_MARKUP_PATTERN = re.compile(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])")


def escape_markdown(value: object) -> str:
    """Return `value` as one line of Markdown, with whitespace collapsed and markup characters escaped."""
    printable_text = "".join(character if character.isprintable() else " " for character in str(value))
    return _MARKUP_PATTERN.sub(r"\\\g<0>", " ".join(printable_text.split()))


def disable_autolinks(markdown: str) -> str:
    """Insert a word joiner (U+2060) into mentions, issue numbers and URLs, which GitHub links even when escaped."""
    return _AUTOLINK_PATTERN.sub("\u2060", markdown)


def format_markdown_table(rows: Iterable[Sequence[object]]) -> str:
    """Return `rows` as a table with escaped cells. The first row is the header."""
    header, *body = ([escape_markdown(cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))
