import os
import random
import time

import pytest

from ageline.datasets.cache import (
    MAX_UNUSED_AGE_S,
    CacheName,
    PackedCache,
    open_cache_directory,
    retain_entries,
    write_pack,
)
from ageline.schemas.reasons import Reason, Rejected
from support.files import read_directory_files


def write_entries(directory, entries):
    """Write one pack. An entry is a list of parts, or None for a rejection."""
    with write_pack(directory, entries) as pack:
        for entry_id, parts in entries.items():
            if parts is None:
                pack.add_rejection(entry_id, Rejected(Reason.NO_FACE, "no face"))
            else:
                pack.add_entry(entry_id, {}, map(pack.write_part, parts))


def read_entries(directory):
    cache = PackedCache(directory, lambda _, parts: [part.read() for part in parts])
    cache.refresh()
    return {entry_id: None if isinstance(parts, Rejected) else parts for entry_id, parts in cache.outcomes.items()}


@pytest.mark.parametrize("seed", range(10))
def test_retained_entries_survive_and_all_other_bytes_are_erased(tmp_path, seed):
    rng = random.Random(seed)
    entries = {}
    for pack_index in range(4):
        pack_entries = {
            f"{pack_index}-{index}": [rng.randbytes(20) for _ in range(rng.randrange(4))] or None
            for index in range(rng.randint(1, 4))
        }
        write_entries(tmp_path, pack_entries)
        entries |= pack_entries
    assert read_entries(tmp_path) == entries
    (tmp_path / "other-format.crops").write_bytes(b"crop of an earlier release")

    retained = {entry_id: parts for entry_id, parts in entries.items() if rng.random() < 0.6}
    retain_entries(tmp_path, retained.__contains__)
    assert read_entries(tmp_path) == retained
    stored_bytes = b"".join(read_directory_files(tmp_path).values())
    erased_parts = [part for entry_id in entries.keys() - retained for part in entries[entry_id] or ()]
    assert not [part for part in (*erased_parts, b"earlier release") if part in stored_bytes]


@pytest.mark.parametrize("pattern", ["*.pack", "*.index"])
def test_truncated_pack_is_skipped_and_can_be_rewritten(tmp_path, pattern):
    write_entries(tmp_path, {"a": [b"first part"]})
    os.truncate(next(tmp_path.glob(pattern)), 5)
    write_entries(tmp_path, {"b": [b"second part"]})
    assert list(read_entries(tmp_path)) == ["b"]
    write_entries(tmp_path, {"a": [b"first part"]})
    assert sorted(read_entries(tmp_path)) == ["a", "b"]


def test_superseded_directories_are_pruned(tmp_path):
    def open_directory(settings, version):
        return open_cache_directory(tmp_path, CacheName.CROPS, settings, version)

    open_directory("current", version=1)
    recent_directory = open_directory("recent", version=1)
    unused_directory = open_directory("unused", version=1)
    os.utime(unused_directory, (time.time() - MAX_UNUSED_AGE_S - 60,) * 2)
    current_directory = open_directory("current", version=2)
    assert set(current_directory.parent.iterdir()) == {current_directory, recent_directory}
