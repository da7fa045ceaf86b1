"""Terminal output: text tables, and escaping of control characters in user-supplied text such as file names."""

import logging
import unicodedata

BIDIRECTIONAL_CONTROLS = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")


class EscapingFormatter(logging.Formatter):
    """Escapes control characters in log messages, which quote users' file names and labels."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))


def format_text_table(rows: list[tuple[str, ...]]) -> str:
    """Return `rows` as left-aligned columns, separated by two spaces."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def escape_unprintable(value: object) -> str:
    """Return `str(value)`, as a quoted ASCII literal if it contains an unprintable character."""
    return str(value) if str(value).isprintable() else ascii(str(value))


def print_lines(*lines: str) -> None:
    """Print each of `lines` with its control characters escaped."""
    for line in lines:
        print(escape_control_characters(line))


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters, surrogates and bidirectional controls escaped. Newlines are kept."""
    return "".join(ascii(character)[1:-1] if _is_control_character(character) else character for character in text)


def _is_control_character(character: str) -> bool:
    if unicodedata.bidirectional(character) in BIDIRECTIONAL_CONTROLS:
        return True
    return character != "\n" and unicodedata.category(character) in ("Cc", "Cs")
