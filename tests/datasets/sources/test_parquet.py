import pytest

from ageline.datasets.erasure.cached_copies import zero_fill_cached_copies
from ageline.datasets.hashing import hash_bytes
from ageline.schemas.errors import AgelineError
from support.files import collect_test_source, write_files
from support.parquet import encode_hub_parquet


def test_class_labels_are_decoded_and_every_row_has_own_name(workspace):
    paths = ["a.jpg", "dir/a.jpg", None, "../.hidden.jpg"]
    rows = [{"image": {"bytes": bytes([index]), "path": path}, "age": index % 2} for index, path in enumerate(paths)]
    rows += [
        {"image": {"bytes": None, "path": "b.jpg"}, "age": 0},
        {"image": {"bytes": b"c", "path": "c.jpg"}, "age": -1},
    ]
    data = encode_hub_parquet(rows, age={"_type": "ClassLabel", "names": ["0-2", "3-9"]})
    path = write_files(workspace.root / "set", {"t.parquet": data}) / "t.parquet"
    listing = collect_test_source(workspace, "parquet", path)
    assert [(record.origin, record.blob.read(), record.label.age_max) for record in listing.records] == [
        ("t.parquet/a.jpg", b"\0", 2),
        ("t.parquet/row2-a.jpg", b"\1", 9),
        ("t.parquet/row3.jpg", b"\2", 2),
        ("t.parquet/row4.jpg", b"\3", 9),
    ]
    assert [reject.reason for reject in listing.rejects] == ["missing_file", "bad_label"]


def test_file_names_give_splits_and_labels_survive_erasure_of_cached_copies(workspace):
    files = {
        f"data/{split}-00000-of-00001.parquet": encode_hub_parquet([{"jpg": split.encode() * 9, "age": 30}])
        for split in ("train", "validation")
    }
    path = write_files(workspace.root / "set.zip", files)
    collect_test_source(workspace, "parquet", path)
    zero_fill_cached_copies(workspace.cache_directory, hash_bytes(b"train" * 9).__eq__)
    assert not any(b"train" * 9 in file.read_bytes() for file in workspace.cache_directory.rglob("*.bin"))
    records = collect_test_source(workspace, "parquet", path).records
    assert [(record.fixed_split, record.label.age) for record in records] == [("train", 30), ("val", 30)]


def test_truncated_file_is_named(workspace):
    path = write_files(workspace.root / "set", {"t.parquet": encode_hub_parquet([{"jpg": b"a", "age": 3}])[:-9]})
    with pytest.raises(AgelineError, match=r"t\.parquet is not a complete Parquet file"):
        collect_test_source(workspace, "parquet", path)
