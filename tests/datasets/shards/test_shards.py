import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import webdataset
from torch.utils.data import DataLoader

from ageline.datasets.shards.reader import EpochSampler, ShardReader
from ageline.schemas.errors import AgelineError
from support.files import read_directory_files
from support.samples import create_sample_record, write_dataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*multi-threaded.*fork")


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    samples = [create_sample_record(index) for index in range(103)] + [
        create_sample_record(index, split="val") for index in range(103, 110)
    ]
    return write_dataset(tmp_path_factory.mktemp("shards") / "dataset", samples, samples_per_shard=30)


def test_stock_webdataset_matches_manifest(dataset_directory):
    manifest = {row["key"]: row for row in pq.read_table(dataset_directory / "manifest.parquet").to_pylist()}
    urls = [
        f"{dataset_directory}/faces/mine-train-{{000000..000003}}.tar",
        f"{dataset_directory}/faces/mine-val-000000.tar",
    ]
    samples = [sample for url in urls for sample in webdataset.WebDataset(url, shardshuffle=False).decode("rgb8")]
    assert {sample["__key__"]: sample["json"] for sample in samples} == manifest
    assert len(samples) == 110
    for sample in samples:
        assert sample["__url__"] == str(dataset_directory / sample["json"]["shard"])
        assert sample["jpg"].mean() == pytest.approx(sample["json"]["age"], abs=1)


@pytest.mark.parametrize("worker_count", [0, 1, 4])
def test_epoch_yields_each_sample_once_for_any_worker_count(dataset_directory, worker_count):
    reader = ShardReader(dataset_directory, splits=["train"])
    loader = DataLoader(reader, 10, sampler=EpochSampler(len(reader), seed=1), num_workers=worker_count)
    first_epoch_keys, second_epoch_keys = ([key for batch in loader for key in batch["key"]] for _ in range(2))
    assert len(loader) == 11
    assert (
        sorted(first_epoch_keys)
        == sorted(second_epoch_keys)
        == sorted(create_sample_record(index).key for index in range(103))
    )
    assert first_epoch_keys != second_epoch_keys
    assert second_epoch_keys == [reader[row]["key"] for row in EpochSampler(103, seed=1, epoch=1)]


def test_ranks_get_equal_disjoint_subsets():
    first_indices, second_indices = (list(EpochSampler(7, seed=0, rank=rank, ranks=2)) for rank in range(2))
    assert (len(first_indices), len(second_indices), len({*first_indices, *second_indices})) == (3, 3, 6)


def test_sorted_source_is_shuffled_across_shards(dataset_directory):
    ages = ShardReader(dataset_directory, splits=["train"]).records["age"].to_numpy()
    assert abs(np.corrcoef(ages, np.arange(len(ages)))[0, 1]) < 0.3


def test_shards_ignore_input_order_and_new_sample_changes_one(tmp_path):
    def build_shards(name, indices):
        return read_directory_files(
            write_dataset(tmp_path / name, [create_sample_record(index) for index in indices], 30) / "faces"
        )

    before = build_shards("a", range(100))
    after = build_shards("c", range(101))
    assert build_shards("b", reversed(range(100))) == before
    assert sum(before[name] != after[name] for name in before if name.endswith(".tar")) == 1


def test_publish_removes_stale_shards(tmp_path):
    write_dataset(tmp_path / "d", [create_sample_record(index) for index in range(100)], 30)
    write_dataset(tmp_path / "d", [create_sample_record(0)])
    assert set(read_directory_files(tmp_path / "d")) == {
        "manifest.parquet",
        "rejects.parquet",
        "clips/index.json",
        "summaries/index.json",
        "faces/index.json",
        "faces/mine-train-000000.tar",
    }


def test_damaged_shard_or_newer_format_is_refused(tmp_path):
    faces_directory = write_dataset(tmp_path / "d", [create_sample_record(0)]) / "faces"
    (faces_directory / "mine-train-000000.tar").write_bytes(
        (faces_directory / "mine-train-000000.tar").read_bytes()[:1024]
    )
    with pytest.raises(AgelineError, match="missing or damaged"):
        ShardReader(tmp_path / "d")
    (faces_directory / "index.json").write_text(
        json.dumps(json.loads((faces_directory / "index.json").read_text()) | {"format_version": 99})
    )
    with pytest.raises(AgelineError, match="newer Ageline"):
        ShardReader(tmp_path / "d")
