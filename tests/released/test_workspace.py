"""A workspace that commit 9d9c984 stored opens unchanged, and gives the outputs that that commit gave."""

import json
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest

from support.commands import run_command
from support.drawn import read_manifest
from support.files import read_directory_files
from support.released import ARCHIVE, OUTPUT_READERS, read_records, run_in_process

# Absolute tolerances, in each output's unit, for other processors' rounding and other builds of the codecs.
TOLERANCES = {
    "read_photos": 0.5,
    "read_clips": 0.5,
    "read_annotated_videos": 0.5,
    "predict_ages": 1,
    "match_photos": 0.03,
    "summarize_video": 0.004,
    "age_photo": 1,
    "score_saved_networks": 1,
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(root)
    return root


@pytest.fixture
def root(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "workspace")


def read_expected(root, name):
    return json.loads((root / "expected.json").read_text())[name]


def test_records_keep_every_released_field(stored):
    records, expected = read_records(stored), read_expected(stored, "read_records")
    assert list(records) == list(expected)
    assert {record["modality"] for record in records.values()} == {"faces", "clips", "summaries"}
    for key, record in expected.items():
        assert {field: records[key][field] for field in record} == record


@pytest.mark.parametrize("name", TOLERANCES)
def test_output_matches_release(root, name):
    outputs, expected = OUTPUT_READERS[name](root), read_expected(root, name)
    assert outputs.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(outputs[key], values, rtol=0, atol=TOLERANCES[name], err_msg=key)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("person 2", "is forgotten"),
        ("albums:3_13.jpg", "is forgotten"),
        ("albums:1_11.jpg", "age 12"),
        ("albums:0_10.jpg", "copy_of_0_10.jpg (duplicate)"),
        ("missing.jpg", "missing_file"),
    ],
)
def test_why_explains_stored_inputs(stored, query, expected):
    assert expected in run_in_process(stored, "why", query)


def test_forget_removes_person_and_duplicates_only(root):
    manifest = read_manifest(root)
    assert "copy_of_0_10.jpg" in run_in_process(root, "forget", "Person 0")
    assert set(read_records(root)) == set(manifest.query("person != 'Person 0'").index)


@pytest.mark.slow
@pytest.mark.parametrize("has_raw_files", [True, False])
def test_rebuild_keeps_samples_splits_and_denylist(root, has_raw_files):
    columns = ["origin", "split", "fold", "age_min", "age_max", "person"]
    expected, denylist = read_manifest(root)[columns], (root / "forgotten.txt").read_text()
    if not has_raw_files:
        shutil.rmtree(root / "data/raw")
    models = read_directory_files(root / "models")
    run_command(root, "ageline", "build")
    pd.testing.assert_frame_equal(read_manifest(root)[columns], expected, check_like=True)
    assert (root / "forgotten.txt").read_text() == denylist
    assert read_directory_files(root / "models") == models
