"""Normalizes person labels, to decide whether two of them identify the same person."""

import re
import unicodedata


def normalize_name_case(person: str) -> str:
    """Return `person` in lower case and stripped: case and outer spaces never distinguish two people."""
    return unicodedata.normalize("NFC", person.strip().lower())  # `casefold` would merge Weiß and Weiss.


def get_identity_key(source: str, person: str) -> str:
    """Return a key that is equal for one person. A label with a digit is an id, valid only within `source`."""
    return f"{source}:{normalize_name_case(person)}" if re.search(r"\d", person) else normalize_name_case(person)


def get_fuzzy_identity_key(source: str, person: str) -> str:
    """Return a key that is equal for labels that may identify one person, and so must share a split.

    It ignores accents and punctuation, and the leading zeros and `.0` that spreadsheets change in ids. Different
    people can have the same key, so it must never change a label or select samples to delete.
    """
    if re.search(r"\d", person):
        return f"{source}:" + re.sub(r"^0*(\d+)(?:\.0)?$", r"\1", person.casefold())
    decomposed = unicodedata.normalize("NFKD", person.casefold())
    # Only Latin accents are removed: in other scripts, combining marks distinguish names.
    letters = "".join(
        char for char in decomposed if unicodedata.category(char)[0] in "LM" and not "\u0300" <= char <= "\u036f"
    )
    return letters or person
