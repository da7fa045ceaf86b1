"""`why`, `forget` and `doctor`, on a real build from an archive, a table and a URL list."""

import shutil

import pandas as pd
import pytest

from ageline.cli.main import main
from ageline.datasets.shards.reader import ShardReader
from support.commands import run_command
from support.files import read_directory_files, write_files
from support.paths import REPOSITORY_ROOT
from support.photos import create_dissimilar_photos, decode_pil_image, encode_pil_image
from support.server import serve_mock_site

PARAMS = """sources:
  old: {kind: fgnet, path: raw/old.tar.gz}
  mine: {kind: table, path: raw/mine, max_loss: 0.9}
  web: {kind: urls, path: raw/web.csv, allow_hosts: 127.0.0.1, max_loss: 0.9}
"""


def create_named_photos():
    """Return synthetic faces by FG-NET file name. They are too dissimilar to be grouped by their embeddings."""
    names = ["001A22", "001A30", "001A33", "002A10", "002A20", "003A25", "004A21", "005A24"]
    return {f"{name}.JPG": data for name, data in zip(names, create_dissimilar_photos(), strict=True)}


@pytest.fixture(scope="module")
def lineage_build(tmp_path_factory, prefect_api_url):
    """Person 001 is also in `mine` as a smaller copy without a name, and on the web as the same bytes."""
    root = tmp_path_factory.mktemp("traced")
    photos = create_named_photos()
    archived_photos = {name: data for name, data in photos.items() if name[:3] in ("001", "002")}
    inner_zip = write_files(root / "inner.zip", archived_photos).read_bytes()
    write_files(root / "raw/old.tar.gz", {"photos.zip": inner_zip})
    (root / "inner.zip").unlink()
    downscaled_copy = encode_pil_image(decode_pil_image(photos["001A33.JPG"]).resize((216, 252)), quality=90)
    table = "file,age,person\nsmall.jpg,33,\nann.jpg,25,Ann Example\nother.jpg,20,001\n"
    files = {"small.jpg": downscaled_copy, "ann.jpg": photos["003A25.JPG"], "other.jpg": photos["004A21.JPG"]}
    write_files(root / "raw/mine", files | {"t.csv": table})
    with serve_mock_site() as site:
        site.routes = {"/a.jpg": photos["001A22.JPG"], "/b.jpg": photos["005A24.JPG"]}
        rows = "".join(f"{site.url}/{name}.jpg,{age}\n" for name, age in (("a", 22), ("b", 24), ("gone", 1)))
        write_files(root, {"raw/web.csv": f"url,age\n{rows}", "params.yaml": PARAMS})
        assert "web: kept 1 of 3" in run_command(root, "ageline", "build", PREFECT_API_URL=prefect_api_url)
    return root


@pytest.fixture
def lineage_copy(lineage_build, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(lineage_build, tmp_path / "moved"))
    return tmp_path / "moved"


@pytest.fixture
def run_ageline(capsys):
    def run_main(*arguments, exit_code=0):
        assert main(list(arguments)) == exit_code
        return "".join(capsys.readouterr())

    return run_main


def read_manifest_by_origin(root):
    return pd.read_parquet(root / "data/dataset/manifest.parquet").set_index("origin")


def test_why_explains_kept_and_rejected_inputs(lineage_copy, run_ageline):
    row = read_manifest_by_origin(lineage_copy).loc["photos.zip/001A33.JPG"]
    output = run_ageline("why", "001a33.jpg")
    assert output == run_ageline("why", row["key"]) == run_ageline("why", "old:photos.zip/001A33.JPG")
    for fragment in (row["shard"], "age 33 (stated), person 001", "mine: small.jpg (near_duplicate)", row["group"]):
        assert fragment in output
    assert f"split {row['split']} and fold {row['fold']}: 3 of old" in output
    assert "Rejected: near_duplicate (a copy of old: photos.zip/001A33.JPG)" in run_ageline("why", "raw/mine/small.jpg")
    assert "Rejected: removed (HTTP Error 404)" in run_ageline("why", "gone.jpg")
    assert "mine: ann.jpg" in run_ageline("why", "ANN EXAMPLE")
    assert "Did you mean 'Ann Example'" in run_ageline("why", "Ann Exampel", exit_code=1)


def test_forget_refuses_ambiguous_id_and_dry_run_changes_nothing(lineage_copy, run_ageline):
    before = read_directory_files(lineage_copy / "data")
    assert "mine:001\n  old:001" in run_ageline("forget", "001", exit_code=1)
    assert "Would forget 5 inputs" in run_ageline("forget", "old:001", "--dry-run")
    assert read_directory_files(lineage_copy / "data") == before
    assert not (lineage_copy / "forgotten.txt").exists()


def test_forget_erases_all_bytes_of_person_and_blocks_copies(lineage_copy, prefect_api_url, run_ageline):
    reader = ShardReader(lineage_copy / "data/dataset")
    forgotten_mask = [origin.startswith("photos.zip/001") for origin in reader.records["origin"].to_pylist()]
    faces = [crop.read() for crop, is_forgotten in zip(reader.crops, forgotten_mask, strict=True) if is_forgotten]
    faces += [data for name, data in create_named_photos().items() if name.startswith("001")]

    def find_files_containing_faces():
        files = read_directory_files(lineage_copy / "data") | read_directory_files(lineage_copy / ".cache")
        return {name for name, data in files.items() if any(face[-300:] in data for face in faces)}

    assert {name.split("/")[0] for name in find_files_containing_faces()} == {
        "dataset",
        "archives",
        "crops",
        "downloads",
    }
    (lineage_copy / ".dvc").mkdir()
    (lineage_copy / ".dvc/config").write_text("['remote \"store\"']\n    url = ../../store\n")
    (lineage_copy / "models/dldl").mkdir(parents=True)
    output = run_ageline("forget", "old:001")
    assert find_files_containing_faces() == set()
    for fragment in ("Removed 3 samples", "raw/old.tar.gz", "raw/mine", "models/dldl", "--cloud -r store"):
        assert fragment in output
    assert (
        len(ShardReader(lineage_copy / "data/dataset"))
        == len(read_manifest_by_origin(lineage_copy))
        == len(forgotten_mask) - 3
    )
    assert (
        "001A"
        not in (lineage_copy / "forgotten.txt").read_text() + pd.read_parquet("data/dataset/rejects.parquet").to_csv()
    )
    assert "is forgotten, by line 2" in run_ageline("why", "raw/mine/small.jpg")

    files_after_forget = read_directory_files(lineage_copy / "data")
    shutil.rmtree(lineage_copy / ".cache/archives")
    assert "Aligning 0 of" in run_command(lineage_copy, "ageline", "build", PREFECT_API_URL=prefect_api_url)
    assert find_files_containing_faces() == set()
    assert read_directory_files(lineage_copy / "data") == files_after_forget


def test_forget_removes_file_without_raw_data(lineage_copy, run_ageline):
    shutil.rmtree(lineage_copy / "raw")
    assert "Source mine was not searched" in run_ageline("forget", "ann.jpg")
    assert "ann.jpg" not in read_manifest_by_origin(lineage_copy).index
    assert len(ShardReader(lineage_copy / "data/dataset")) == len(read_manifest_by_origin(lineage_copy))


def test_repeated_forget_covers_restored_source_and_keeps_other_downloads(lineage_copy, run_ageline):
    (lineage_copy / "raw/mine").rename(lineage_copy / "away")
    run_ageline("forget", "Ann Example")
    (lineage_copy / "away").rename(lineage_copy / "raw/mine")
    write_files(lineage_copy, {"raw/mine/t.csv": "file,age,person\nann.jpg,25,Ann Example\nsmall.jpg,33,Ann Example\n"})
    (lineage_copy / "raw/web.csv").write_text("url,age\nhttp://127.0.0.1:9/a.jpg,1\n")
    run_ageline("forget", "Ann Example")
    assert "photos.zip/001A33.JPG" not in read_manifest_by_origin(lineage_copy).index
    assert len(list(lineage_copy.glob("data/downloads/photos/web/??/*"))) == 2  # Neither shows Ann Example.


def test_unrelated_file_with_same_name_matches_no_input(lineage_copy, run_ageline):
    write_files(lineage_copy, {"elsewhere/small.jpg": "other bytes"})
    for query in ("elsewhere/small.jpg", "nowhere/ann.jpg"):
        assert "nothing is changed" in run_ageline("forget", query, exit_code=1)


def test_doctor_reports_all_problems(lineage_copy, run_ageline, monkeypatch):
    shutil.copy(REPOSITORY_ROOT / "dvc.yaml", lineage_copy)
    assert "No problems found" in run_ageline("doctor")
    (lineage_copy / "raw/old.tar.gz").write_bytes(b"cut")
    (lineage_copy / "raw/web.csv").unlink()
    (lineage_copy / "params.yaml").write_text(PARAMS + "download: {cookies: gone.txt}\n")
    write_files(lineage_copy, {"models/dldl/model.safetensors": "cut", "forgotten.txt": "Ann\n"})
    monkeypatch.setenv("AGELINE_DEVICE", "tpu")
    output = run_ageline("doctor", exit_code=1)
    assert "The source path raw/web.csv does not exist, so its published samples will be carried over" in output
    problems = [line[8:].partition(":")[0] for line in output.splitlines() if line.startswith("PROBLEM")]
    assert problems == [
        *("Device", "Overrides", "Source old", "Source mine", "Face models", "Trained models", "yt-dlp")
    ]
