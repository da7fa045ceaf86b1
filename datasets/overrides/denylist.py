"""Reads and extends `forgotten.txt`, the denylist of people, files and origins that no build may use.

The file is committed to Git, so it holds hashes instead of names.
"""

import re
from datetime import date

from ...schemas.errors import AgelineError
from ...schemas.reasons import Reason, Rejected, RejectRecord
from ...schemas.workspace import Workspace
from ..file_io import write_bytes
from ..hashing import hash_json
from ..person_names import get_fuzzy_identity_key, get_identity_key
from ..tables.formats import decode_text

DENYLIST_HEADER = (
    "# Written by `ageline forget`, a line for each request. Commit this file. Delete a line to undo its request.\n"
)
DENYLIST_REJECT_DETAIL = "listed in forgotten.txt"
DENYLIST_HASH_DIGITS = 24
_DENYLIST_LINE_PATTERN = re.compile(rf"\d{{4}}-\d\d-\d\d(?: +[a-z]+:[0-9a-f]{{{DENYLIST_HASH_DIGITS}}})+")


class Denylist:
    def __init__(self, workspace: Workspace) -> None:
        self._path = workspace.denylist_path
        self._text = decode_text(self._path.read_bytes(), self._path.name) if self._path.is_file() else DENYLIST_HEADER
        self.line_number_by_hash: dict[str, int] = {}
        """Each key has its prefix: `person:`, `file:` or `origin:`."""
        for line_number, raw_line in enumerate(self._text.splitlines(), 1):
            line = raw_line.partition("#")[0].strip().lower()
            if not line:
                continue
            if not _DENYLIST_LINE_PATTERN.fullmatch(line):
                raise AgelineError(
                    f"{self._path.name}, line {line_number}: expected a date followed by hashes. To add a person or "
                    "a file, run `ageline forget`. After a merge conflict, keep the lines of both branches."
                )
            self.line_number_by_hash |= dict.fromkeys(line.split()[1:], line_number)

    def has_file(self, sha256: str) -> bool:
        return format_denylist_checksum(sha256) in self.line_number_by_hash

    def has_origin(self, source_name: str, origin: str) -> bool:
        return hash_denylist_origin(source_name, origin) in self.line_number_by_hash

    def check_input(self, source_name: str, origin: str, person: str | None = None, sha256: str | None = None) -> None:
        """Raise `Rejected` if `origin`, `person` or `sha256` is listed."""
        if self.line_number_by_hash and (
            self.has_origin(source_name, origin)
            or (person and not self.line_number_by_hash.keys().isdisjoint(list_person_hashes(source_name, person)))
            or (sha256 and self.has_file(sha256))
        ):
            raise Rejected(Reason.FORGOTTEN, DENYLIST_REJECT_DETAIL)

    def add_hashes(self, hashes: set[str]) -> None:
        """Append one line to the file, with today's date and those of `hashes` that are not yet listed, if any."""
        new_hashes = sorted(hashes - self.line_number_by_hash.keys())
        if new_hashes:
            self._text = f"{self._text.rstrip()}\n{date.today()} {' '.join(new_hashes)}\n".lstrip()
            write_bytes(self._path, self._text.encode())
            self.line_number_by_hash |= dict.fromkeys(new_hashes, self._text.count("\n"))


def hash_denylist_person(source_name: str, person: str, only_in_source: bool = False) -> str:
    scope = source_name if only_in_source else ""
    return f"person:{hash_json(scope, get_identity_key(source_name, person))[:DENYLIST_HASH_DIGITS]}"


def list_person_hashes(source_name: str, person: str) -> set[str]:
    """Return every hash that matches `person`, including that of the fuzzy identity key, which Ageline 0.4 wrote."""
    fuzzy_key_hash = f"person:{hash_json(get_fuzzy_identity_key(source_name, person))[:DENYLIST_HASH_DIGITS]}"
    return {
        hash_denylist_person(source_name, person),
        hash_denylist_person(source_name, person, only_in_source=True),
        fuzzy_key_hash,
    }


def format_denylist_checksum(sha256: str) -> str:
    return f"file:{sha256[:DENYLIST_HASH_DIGITS]}"


def hash_denylist_origin(source_name: str, origin: str) -> str:
    """Return the hash of `origin`. A path is scoped to its source, but a URL has the same hash in every source."""
    return f"origin:{hash_json('' if '://' in origin else source_name, origin)[:DENYLIST_HASH_DIGITS]}"


def create_forgotten_reject(source_name: str, origin: str) -> RejectRecord:
    """Return a reject with a hash in place of `origin`, because a file name may contain the person's name."""
    redacted_origin = f"forgotten-{hash_denylist_origin(source_name, origin)[-16:]}"
    return RejectRecord(source_name, redacted_origin, Reason.FORGOTTEN, DENYLIST_REJECT_DETAIL)
