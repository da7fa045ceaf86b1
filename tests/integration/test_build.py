"""`ageline build` with the real face detector, reporting to a running Prefect server."""

import json
import time

import httpx
import pandas as pd
import pytest

from support.builds import FGNET_WORKSPACE_PARAMS, get_unused_photos, run_build_command
from support.files import read_directory_files, write_files


def test_flow_tasks_and_summary_appear_on_user_server(fgnet_build, prefect_api_url):
    def list_resources(resource_type):
        return httpx.post(f"{prefect_api_url}/{resource_type}/filter", json={}).json()

    assert "COMPLETED" in {flow["state_type"] for flow in list_resources("flow_runs")}
    assert any("a: kept 150 of 150" in artifact["data"] for artifact in list_resources("artifacts"))
    deadline = time.monotonic() + 60
    while not {"align-0", "clean", "validate", "shard-0"} <= {task["name"] for task in list_resources("task_runs")}:
        assert time.monotonic() < deadline
        time.sleep(0.5)


def test_incremental_build_aligns_only_changed_files_and_keeps_other_shards(fgnet_copy, prefect_api_url):
    shard_mtimes = {file: file.stat().st_mtime_ns for file in fgnet_copy.glob("data/dataset/faces/b-*.tar")}
    (fgnet_copy / "a/001A12.JPG").unlink()
    (fgnet_copy / "a/001A15.JPG").rename(fgnet_copy / "a/001A26.JPG")
    write_files(fgnet_copy / "a", dict(zip(("001A18.JPG", "041A02.JPG"), get_unused_photos(), strict=True)))
    assert "Aligning 2 of 210 photos" in run_build_command(fgnet_copy, prefect_api_url)
    origins = set(pd.read_parquet(fgnet_copy / "data/dataset/manifest.parquet")["origin"])
    assert origins & {"001A12.JPG", "001A15.JPG", "001A26.JPG", "041A02.JPG"} == {"001A26.JPG", "041A02.JPG"}
    assert shard_mtimes
    assert shard_mtimes == {file: file.stat().st_mtime_ns for file in shard_mtimes}


def test_excess_loss_fails_build_keeps_shards_and_writes_rejects(fgnet_copy, fgnet_build, prefect_api_url):
    write_files(fgnet_copy / "a", {f"099A{age:02d}.JPG": f"not photo {age}" for age in range(60)})
    output = run_build_command(fgnet_copy, prefect_api_url, expect_failure=True)
    assert "Source a has 60 of 210 inputs rejected" in output
    assert "60 unreadable, such as 099A00.JPG" in output
    assert (pd.read_parquet(fgnet_copy / "data/failed-build/rejects.parquet")["reason"] == "unreadable").sum() == 60
    assert read_directory_files(fgnet_copy / "data/dataset") == read_directory_files(fgnet_build / "data/dataset")


@pytest.mark.slow
def test_absent_source_stays_until_removed_from_params(fgnet_copy, fgnet_build, prefect_api_url):
    (fgnet_copy / "b.zip").unlink()
    assert "Source b: 60 published samples are carried over" in run_build_command(fgnet_copy, prefect_api_url)
    assert read_directory_files(fgnet_copy / "data/dataset") == read_directory_files(fgnet_build / "data/dataset")
    (fgnet_copy / "params.yaml").write_text(FGNET_WORKSPACE_PARAMS.replace("  b: {", "  c: {optional: true, "))
    assert "Source c is skipped" in run_build_command(fgnet_copy, prefect_api_url)
    assert json.loads((fgnet_copy / "metrics/dataset.json").read_text())["c"] == {"left_out": 1}
    assert not list(fgnet_copy.glob("data/dataset/faces/b-*"))


def test_unreachable_prefect_server_is_reported(fgnet_copy):
    assert "No Prefect server answers" in run_build_command(fgnet_copy, "http://127.0.0.1:9/api", expect_failure=True)


def test_croissant_lists_only_columns_that_its_tables_have(synthetic_build):
    dataset_directory = synthetic_build / "data/dataset"
    record_sets = json.loads((dataset_directory / "croissant.json").read_text())["recordSet"]
    sources = [field["source"] for record_set in record_sets for field in record_set["field"]]
    for name in ("manifest.parquet", "rejects.parquet"):
        columns = [source["extract"]["column"] for source in sources if source["fileObject"]["@id"] == name]
        assert columns == list(pd.read_parquet(dataset_directory / name).columns)
