"""Gives access to the files of a source that is a zip or tar archive, or that contains such archives.

The members of an archive are extracted once, and concatenated into one file in the cache. This gives workers random
access even to a compressed tar, and no member name is ever used as a file system path.
"""

import hashlib
import lzma
import posixpath
import re
import tarfile
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import webencodings

from ...schemas.errors import AgelineError
from ..file_io import FileSlice, read_json, write_atomically, write_json
from ..file_types import PHOTO_SUFFIXES, is_system_file, normalize_file_name
from ..hashing import hash_json
from .base import SourceFiles
from .local import get_cached_checksum
from .parquet import iter_parquet_members

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
CORRUPT_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    RuntimeError,
    UnicodeError,
)
UTF8_FLAG = 0x800  # The general purpose bit of a zip member whose name is UTF-8.
# Windows saves a table in its ANSI code page, and the member names of a zip in the matching OEM code page.
OEM_ENCODINGS = {"windows-1250": "cp852", "windows-1251": "cp866", "windows-1252": "cp850", "windows-1254": "cp857"}

MAX_ARCHIVE_DEPTH = 3
MAX_COMPRESSION_RATIO = 100
MIN_EXTRACTION_QUOTA_BYTES = 2**30
MIN_MEMBER_COST_BYTES = 4096  # Charged even for an empty member, so that millions of them exceed the quota.

_PATH_TRAVERSAL_PATTERN = re.compile(r"\.\.(/|$)|/|[A-Za-z]:/")
_ARCHIVE_SUFFIX_PATTERN = re.compile(f"(?i)({'|'.join(map(re.escape, ARCHIVE_SUFFIXES))})$")

ArchiveMember = tuple[str, int, IO[bytes] | str]
"""A member's name, its size in bytes, and either its content or, for a link, the name of its target."""
MemberIndex = dict[str, tuple[int, int, str]]
"""Each member's offset, size and checksum in the extracted file, by name."""


class ExtractionQuota:
    """The number of bytes that may still be extracted from a source's archives, including nested ones."""

    def __init__(self, packed_bytes: int) -> None:
        self._remaining_bytes = max(MIN_EXTRACTION_QUOTA_BYTES, MAX_COMPRESSION_RATIO * packed_bytes)

    def consume_bytes(self, size_bytes: int, archive_path: Path) -> None:
        self._remaining_bytes -= max(size_bytes, MIN_MEMBER_COST_BYTES)
        if self._remaining_bytes < 0:
            raise AgelineError(
                f"{archive_path} is refused as a decompression bomb: the source extracts to over "
                f"{MAX_COMPRESSION_RATIO} times its size, which photos never do."
            )


class ArchiveFiles(SourceFiles):
    """The members of one archive. It is extracted on first access."""

    def __init__(
        self,
        path: Path,
        cache_directory: Path,
        nested_slice: FileSlice | None = None,
        quota: ExtractionQuota | None = None,
    ) -> None:
        """If `nested_slice` is given, the archive is read from it, and `path` is only its name."""
        super().__init__(cache_directory)
        self._path = path
        self._nested_slice = nested_slice
        self._is_parquet = path.suffix.lower() == ".parquet"
        self.quota = quota or ExtractionQuota(nested_slice.size if nested_slice else path.stat().st_size)
        self._checksum = nested_slice.sha256 if nested_slice else get_cached_checksum(path, cache_directory)
        key_parts = (nested_slice.path, str(path)) if nested_slice else (str(path),)
        self._extracted_path = cache_directory / "archives" / f"{hash_json(*key_parts)[:16]}.bin"

    def hash_content(self) -> str:
        return self._checksum

    def names(self) -> list[str]:
        return sorted(self._member_index)

    def _find_file(self, name: str) -> FileSlice | None:
        name = posixpath.normpath(name)
        matches = (
            [name] if name in self._member_index else self._names_by_normalized_name.get(normalize_file_name(name), [])
        )
        if len(matches) != 1:
            return None
        offset, size, checksum = self._member_index[matches[0]]
        return FileSlice(str(self._extracted_path), offset, size, checksum, is_cached=True)

    @cached_property
    def _names_by_normalized_name(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in self._member_index:
            names[normalize_file_name(name)].append(name)
        return names

    @cached_property
    def _member_index(self) -> MemberIndex:
        """The index from the stored listing if that is current, or else from a new extraction.

        In a listing, `is` holds the archive's checksum and the extracted size, and `places` holds the index.
        """
        listing_path = self._extracted_path.with_suffix(".json")
        listing = read_json(listing_path)
        if self._extracted_path.is_file():
            extracted_bytes = self._extracted_path.stat().st_size
            if listing.get("is") == [self._checksum, extracted_bytes] and listing.get("encoding") == self.encoding:
                self.quota.consume_bytes(extracted_bytes, self._path)
                return listing["places"]
        listing_path.unlink(missing_ok=True)
        if self._nested_slice:
            self._nested_slice.verify_checksum()
        with write_atomically(self._extracted_path) as temporary_path, temporary_path.open("wb") as output_file:
            try:
                member_index = self._extract_members(output_file)
            except (*CORRUPT_ARCHIVE_ERRORS, OSError, ValueError) as error:
                if isinstance(error, OSError) and error.errno:  # This is an I/O error, not a corrupt archive.
                    raise
                message = str(error) or "unexpected end of file"
                detail = message.splitlines()[0].rstrip(":")
                format_message = "Parquet file of images" if self._is_parquet else "zip or tar archive"
                raise AgelineError(f"{self._path} is not a complete {format_message} ({detail}).") from error
        cache_key = [self._checksum, self._extracted_path.stat().st_size]
        write_json(listing_path, {"is": cache_key, "encoding": self.encoding, "places": member_index}, indent=None)
        return member_index

    def _extract_members(self, output_file: IO[bytes]) -> MemberIndex:
        member_index = {}
        link_targets = {}
        members = iter_archive_members(self._nested_slice or self._path, self.encoding, self._is_parquet)
        for stored_name, size, content in members:
            self.quota.consume_bytes(size, self._path)
            name = self._validate_member_path(stored_name, stored_name)
            if is_system_file(name):
                continue
            if isinstance(content, str):
                link_targets[name] = self._validate_member_path(content, stored_name)
                continue
            offset = output_file.tell()
            checksum = hashlib.sha256()
            while chunk := content.read(2**20):
                checksum.update(chunk)
                output_file.write(chunk)
            member_index[name] = offset, output_file.tell() - offset, checksum.hexdigest()
        links = {name: member_index[target] for name, target in link_targets.items() if target in member_index}
        return member_index | links

    def _validate_member_path(self, path: str, member_name: str) -> str:
        """Return `path` normalized, or raise `AgelineError` if it points outside the archive."""
        path = posixpath.normpath(path)
        if _PATH_TRAVERSAL_PATTERN.match(path):
            raise AgelineError(
                f"{self._path} is refused: its member {member_name!r} points outside the archive. "
                "Create the archive again with relative paths."
            )
        return path


class NestedArchiveFiles(SourceFiles):
    """The files of `outer`, with each archive among them replaced by its members.

    A member is listed as `<archive>/<member>`. Its aliases are the paths that it would have if the archive were
    extracted in place. A member that has already been extracted there is not listed again.
    """

    def __init__(
        self,
        outer: SourceFiles,
        depth: int = 1,
        quota: ExtractionQuota | None = None,
        suffixes: tuple[str, ...] = ARCHIVE_SUFFIXES,
    ) -> None:
        """The files of `outer` whose names end with one of `suffixes` are read as archives."""
        super().__init__(outer.cache_directory)
        self._suffixes = suffixes
        self._outer = outer
        self._depth = depth
        self.entry_file = outer.entry_file
        self.encoding = outer.encoding
        self._quota = quota or (outer.quota if isinstance(outer, ArchiveFiles) else None)

    def names(self) -> list[str]:
        return self._names

    def prefetch(self, names: list[str]) -> None:
        self._outer.prefetch([name for name in names if name not in self._members])

    def _find_file(self, name: str) -> FileSlice | None:
        if name in self._members:
            matches = [name]
        else:
            outer_file = self._outer.blob(name)
            if outer_file:
                return outer_file
            matches = self._names_by_alias.get(normalize_file_name(posixpath.normpath(name)), [])
        if len(matches) != 1:
            return None
        archive_files, member_name, _ = self._members[matches[0]]
        return archive_files.blob(member_name)

    @cached_property
    def _outer_names(self) -> list[str]:
        return self._outer.names()

    @cached_property
    def _names(self) -> list[str]:
        return sorted([*(name for name in self._outer_names if not is_archive(name, self._suffixes)), *self._members])

    @cached_property
    def _members(self) -> dict[str, tuple[SourceFiles, str, set[str]]]:
        """Each member's archive, its name in that archive and its normalized aliases, by listed name."""
        archive_names = [name for name in self._outer_names if is_archive(name, self._suffixes)]
        self._outer.prefetch(archive_names)
        archive_slices = {name: file_slice for name in archive_names if (file_slice := self._outer.blob(name))}
        if not archive_slices:
            return {}
        if self._depth >= MAX_ARCHIVE_DEPTH:
            raise AgelineError(
                f"{archive_names[0]} is refused: archives may be nested at most {MAX_ARCHIVE_DEPTH} levels deep."
            )
        quota = self._quota or ExtractionQuota(sum(file_slice.size for file_slice in archive_slices.values()))
        inner_depth = self._depth + 1 if isinstance(self._outer, ArchiveFiles) else self._depth
        outer_name_by_alias = {normalize_file_name(name): name for name in self._outer_names}
        members = {}
        for archive_name, archive_slice in archive_slices.items():
            archive = ArchiveFiles(Path(archive_name), self.cache_directory, archive_slice, quota)
            archive.encoding = self.encoding
            inner = NestedArchiveFiles(archive, inner_depth, quota)
            extraction_directories = (posixpath.dirname(archive_name), _ARCHIVE_SUFFIX_PATTERN.sub("", archive_name))
            aliases_by_member = {
                member: {normalize_file_name(posixpath.join(directory, member)) for directory in extraction_directories}
                for member in inner.names()
            }
            name_collisions = [
                (member, outer_name_by_alias[alias])
                for member, aliases in aliases_by_member.items()
                for alias in aliases
                if alias in outer_name_by_alias
            ]
            extracted_members = {
                member
                for member, outer_name in name_collisions
                if _get_file_checksum(inner, member) == _get_file_checksum(self._outer, outer_name)
            }
            if extracted_members:  # A table that was edited after its extraction supersedes the archived version.
                extracted_members |= {
                    member for member, _ in name_collisions if not member.lower().endswith(PHOTO_SUFFIXES)
                }
            for member, aliases in aliases_by_member.items():
                if member not in extracted_members:
                    members[f"{archive_name}/{member}"] = (inner, member, aliases)
        return members

    @cached_property
    def _names_by_alias(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name, (_, _, aliases) in self._members.items():
            for alias in {normalize_file_name(name), *aliases}:
                names[alias].append(name)
        return names


def is_archive(name: str, suffixes: tuple[str, ...] = ARCHIVE_SUFFIXES) -> bool:
    return name.lower().endswith(suffixes)


def iter_archive_members(
    archive: Path | FileSlice, encoding: str | None = None, is_parquet: bool = False
) -> Iterator[ArchiveMember]:
    """Yield the files and links of an archive in stored order. `encoding` decodes the names that are not UTF-8."""
    with archive.open("rb") if isinstance(archive, Path) else open_file_slice(archive) as file:
        magic = file.read(2)
        file.seek(0)
        if is_parquet:
            yield from iter_parquet_members(file)
        else:
            yield from (_iter_zip_members if magic == b"PK" else _iter_tar_members)(file, encoding)


def open_file_slice(file_slice: FileSlice) -> Any:
    import pyarrow as pa

    return pa.BufferReader(pa.memory_map(file_slice.path).read_buffer().slice(file_slice.offset, file_slice.size))


def _iter_zip_members(file: IO[bytes], encoding: str | None) -> Iterator[ArchiveMember]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename
            if not member.flag_bits & UTF8_FLAG:  # macOS and `zip` write UTF-8 names without setting the flag.
                with suppress(UnicodeEncodeError):  # Raised if an extra field has supplied the Unicode name.
                    name = _decode_member_name(name.encode("cp437"), encoding, is_zip=True) or name
            name = name.replace("\\", "/")
            if not name.endswith("/"):
                with archive.open(member) as content:
                    yield name, member.file_size, content


def _iter_tar_members(file: IO[bytes], encoding: str | None) -> Iterator[ArchiveMember]:
    with tarfile.open(fileobj=file) as tar:
        for member in tar:
            raw_name = member.name.encode(errors="surrogateescape")
            member.name = _decode_member_name(raw_name, encoding, is_zip=False) or member.name
            if member.islnk() or member.issym():
                base_directory = posixpath.dirname(member.name) if member.issym() else ""
                yield member.name, 0, posixpath.join(base_directory, member.linkname)
            elif member.isfile() and (content := tar.extractfile(member)):
                yield member.name, member.size, content
        # tarfile accepts a file that is truncated between two members, so check for the end-of-archive block.
        stream: Any = tar.fileobj
        stream.seek(tar.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("unexpected end of file")
        for _ in range(64):  # A compressed stream's checksum is verified only when its end is read.
            stream.read(2**20)


def _decode_member_name(raw_name: bytes, encoding: str | None, is_zip: bool) -> str | None:
    """Decode `raw_name` as UTF-8, or else with `encoding`. Return None if neither is valid."""
    codec = webencodings.lookup(encoding or "")
    oem_encoding = OEM_ENCODINGS.get(codec.name) if codec else None
    with suppress(UnicodeError, LookupError):
        name = raw_name.decode()
        if encoding and not oem_encoding:
            # Accept UTF-8 only if `encoding` can represent the result. The GBK bytes of 图片 are also valid UTF-8,
            # for two characters that GBK lacks.
            unicodedata.normalize("NFC", name).encode(encoding)
        return name
    for candidate_encoding in filter(None, (oem_encoding if is_zip else None, encoding, "utf-8")):
        with suppress(UnicodeError, LookupError):
            return raw_name.decode(candidate_encoding)
    return None


def _get_file_checksum(files: SourceFiles, name: str) -> str | None:
    file_slice = files.blob(name)
    return file_slice.sha256 if file_slice else None
