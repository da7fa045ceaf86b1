"""No command drops a published sample unless the user removed it or changed a rule. All faces are synthetic."""

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
from collections import Counter

import pandas as pd
import pytest

from ageline.cli.main import main
from ageline.datasets.download.store import DownloadStore, migrate_downloads
from ageline.datasets.hashing import hash_bytes, hash_json
from ageline.datasets.overrides.corrections import Corrections
from ageline.datasets.overrides.denylist import Denylist, hash_denylist_origin
from ageline.datasets.person_names import get_fuzzy_identity_key
from ageline.datasets.publishing.carry_over import CarryOverCollector
from ageline.datasets.publishing.decisions import check_shards_pulled, load_committed_decisions
from ageline.datasets.publishing.validation import check_file_count
from ageline.datasets.scan import scan_workspace
from ageline.datasets.shards.reader import ClipReader, ShardReader
from ageline.schemas.dataset_files import PROVENANCE_FILE, load_provenance
from ageline.schemas.errors import AgelineError
from ageline.schemas.params import load_params
from ageline.schemas.reasons import Rejected
from ageline.schemas.sources import Source
from ageline.schemas.workspace import Workspace
from support.builds import read_build_outputs, run_build_command
from support.commands import commit_all_files, parse_executed_stages, run_command
from support.drawn import (
    SYNTHETIC_PEOPLE_BY_SOURCE,
    SYNTHETIC_WORKSPACE_PARAMS,
    create_synthetic_workspace,
    format_landmarks,
    read_manifest,
)
from support.files import collect_test_source, read_directory_files, write_files
from support.paths import REPOSITORY_ROOT
from support.server import serve_mock_site


def run_in_process(root, *arguments):
    with contextlib.chdir(root):
        return main(list(arguments))


def run_until_rename(root, rename_index, path_substring, *arguments, **environment):
    """Kill `ageline` before its rename `rename_index` to a path with `path_substring`. Return whether it was killed."""
    environment |= {
        "PYTHONPATH": str(REPOSITORY_ROOT / "tests/support/rename_killer"),
        "KILL_AT_RENAME": str(rename_index),
        "KILL_PATH_SUBSTRING": path_substring,
    }
    process = subprocess.run(["ageline", *arguments], cwd=root, env=os.environ | environment, capture_output=True)
    assert process.returncode in (0, -signal.SIGKILL), process.stderr
    return bool(process.returncode)


def delete_raw_files(root):
    for name in ("raw", ".cache"):
        shutil.rmtree(root / name)


def list_people(root):
    manifest = read_manifest(root).dropna(subset="person")
    return set(zip(manifest["source"], manifest["person"], strict=True))


def test_build_without_raw_files_applies_denylist_and_corrections(synthetic_copy, prefect_api_url):
    before = read_manifest(synthetic_copy)
    files_before = read_directory_files(synthetic_copy / "data/dataset")
    delete_raw_files(synthetic_copy)
    assert run_in_process(synthetic_copy, "forget", "Ann Example") == 0
    # This simulates an entry merged from another clone.
    Denylist(Workspace(synthetic_copy)).add_hashes({hash_denylist_origin("named", "0_10.jpg")})
    corrections = "source,origin,who,age,birth_year\nnamed,1_40.JPG,,44,\ntalks,,di example,,1970\n"
    (synthetic_copy / "corrections.csv").write_text(corrections)
    assert "Source extra: 6 published samples are carried over" in run_build_command(synthetic_copy, prefect_api_url)

    after = read_manifest(synthetic_copy)
    dropped_samples = before.drop(after.index)
    assert sorted(dropped_samples["origin"]) == ["0_10.jpg", "4_10.jpg", "4_40.jpg"]
    changed = after[after["age"].fillna(0) != before.loc[after.index, "age"].fillna(0)]
    assert dict(zip(changed["origin"], changed["age"], strict=True)) == {"1_40.jpg": 44, "talk.mp4": 40}
    assert after[["split", "fold", "group"]].equals(before.loc[after.index, ["split", "fold", "group"]])
    unaffected_shards = {name: data for name, data in files_before.items() if "/extra-" in name or "/stories-" in name}
    assert (
        unaffected_shards and unaffected_shards.items() <= read_directory_files(synthetic_copy / "data/dataset").items()
    )
    assert ClipReader(synthetic_copy / "data/dataset")[0]["frames"].shape[0] == 10
    assert json.loads((synthetic_copy / "metrics/dataset.json").read_text())["named"] == {"kept": 7, "rejected": 4}


@pytest.mark.parametrize(
    ("old", "new", "setting"),
    [
        ("faces:", "crop: {margin: 0.3}\nfaces:", "crop.margin"),
        ("faces:", "clean: {min_face_px: 5}\nfaces:", "clean.min_face_px"),
        ("path: raw/named", "path: raw/typo", "sources.named.path"),
        ("path: raw/named", "path: raw/named, given: {gender: f}", "sources.named.given"),
    ],
)
def test_carry_over_refuses_setting_that_needs_raw_files(synthetic_copy, old, new, setting):
    (synthetic_copy / "params.yaml").write_text(SYNTHETIC_WORKSPACE_PARAMS.replace(old, new))
    with pytest.raises(AgelineError, match=f"{setting} has changed"):
        CarryOverCollector(Workspace(synthetic_copy), load_params(synthetic_copy / "params.yaml"), "cpu").add_source(
            "named"
        )


@pytest.mark.parametrize(
    ("row", "message"), [("named,nope.jpg,,3", "has no input 'nope.jpg'"), ("named,,Li-Na,3", "has no person 'Li-Na'")]
)
def test_carry_over_refuses_unmatched_correction(synthetic_copy, row, message):
    (synthetic_copy / "corrections.csv").write_text(f"source,origin,who,age\n{row}\n")
    with pytest.raises(AgelineError, match=message):
        CarryOverCollector(Workspace(synthetic_copy), load_params(synthetic_copy / "params.yaml"), "cpu").add_source(
            "named"
        )


def test_scan_notices_correction_of_absent_source(synthetic_copy):
    def scan_sources():
        scan_workspace(Workspace(synthetic_copy), load_params(synthetic_copy / "params.yaml"))
        return json.loads((synthetic_copy / "sources.lock.json").read_text())["sources"]

    before = scan_sources()
    delete_raw_files(synthetic_copy)
    assert scan_sources() == before
    (synthetic_copy / "corrections.csv").write_text("source,origin,age\nnamed,0_10.jpg,11\n")
    assert scan_sources()["named"] != before["named"]


@pytest.mark.slow
def test_refused_build_changes_nothing(synthetic_copy, prefect_api_url):
    delete_raw_files(synthetic_copy)
    (synthetic_copy / "corrections.csv").write_text("source,who,person\nnamed,Lina,AB\nnamed,AB,Lina\n")
    run_build_command(synthetic_copy, prefect_api_url)
    before = read_build_outputs(synthetic_copy)
    run_build_command(synthetic_copy, prefect_api_url)
    assert read_build_outputs(synthetic_copy) == before  # The swap is applied once.
    (synthetic_copy / "params.yaml").write_text(SYNTHETIC_WORKSPACE_PARAMS + "crop: {size_px: 128}\n")
    assert "crop.size_px has changed" in run_build_command(synthetic_copy, prefect_api_url, expect_failure=True)
    (synthetic_copy / "params.yaml").write_text(SYNTHETIC_WORKSPACE_PARAMS)
    (synthetic_copy / "corrections.csv").unlink()
    assert "a correction was deleted" in run_build_command(synthetic_copy, prefect_api_url, expect_failure=True)
    assert read_build_outputs(synthetic_copy) == before


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_commands_drop_only_what_the_user_removed(synthetic_copy, prefect_api_url, seed):
    rng = random.Random(seed)
    expected = read_manifest(synthetic_copy)
    params_lines = SYNTHETIC_WORKSPACE_PARAMS.splitlines(keepends=True)
    raw_files = read_directory_files(synthetic_copy / "raw")
    for _ in range(3):
        shutil.rmtree(synthetic_copy / "raw", ignore_errors=True)
        absent_prefixes = tuple(rng.sample(["named/", "extra/", "talks/", "stories", "named/0", "talks/talk."], 3))
        if "named/0" in absent_prefixes:
            absent_prefixes += tuple(f"named/{prefix}" for prefix in "1234b")  # Only the source's table remains.
        write_files(
            synthetic_copy / "raw",
            {name: data for name, data in raw_files.items() if not name.startswith(absent_prefixes)},
        )
        action = rng.choice(["forget", "remove source", "delete cache", "reshard"])
        source = rng.choice(sorted(SYNTHETIC_PEOPLE_BY_SOURCE))
        people = sorted(set(expected.query("source == @source")["person"]))
        if action == "forget" and people:
            person = rng.choice(people)
            assert run_in_process(synthetic_copy, "forget", f"{source}:{person}") == 0
            expected = expected[(expected["source"] != source) | (expected["person"] != person)]
        elif action == "remove source":
            params_lines = [line for line in params_lines if not line.startswith(f"  {source}:")]
            expected = expected[expected["source"] != source]
        elif action == "delete cache":
            shutil.rmtree(synthetic_copy / ".cache")
        (synthetic_copy / "params.yaml").write_text(
            "".join(params_lines) + f"shards: {{samples: {rng.randint(1, 9)}}}\n"
        )
        run_build_command(synthetic_copy, prefect_api_url)
        columns = ["split", "fold", "age", "person"]
        assert read_manifest(synthetic_copy)[columns].sort_index().equals(expected[columns].sort_index())


@pytest.mark.slow
def test_forget_and_repro_in_pulled_clone_keep_other_samples(tmp_path, prefect_api_url):
    origin = tmp_path / "origin"
    clone = tmp_path / "clone"
    run_command(tmp_path, "ageline", "init", origin)
    create_synthetic_workspace(origin)
    defaults = "predictions: {}\ndownload: {}\ncrop: {}\nclean: {}\nshards: {}\n"
    write_files(
        origin, {"params.yaml": SYNTHETIC_WORKSPACE_PARAMS.replace("named}", "named, optional: true}") + defaults}
    )
    (origin / ".gitignore").write_text((origin / ".gitignore").read_text() + "/raw/\n")
    run_command(origin, "dvc", "remote", "add", "--default", "store", tmp_path / "store")
    run_command(origin, "dvc", "repro", "build", PREFECT_API_URL=prefect_api_url)
    commit_all_files(origin)
    run_command(origin, "dvc", "push")
    run_command(tmp_path, "git", "clone", "--quiet", origin, clone)
    shutil.copytree(origin / "raw/talks", clone / "raw/talks")
    assert "Run `dvc pull`" in run_build_command(clone, prefect_api_url, expect_failure=True)
    run_command(clone, "dvc", "pull", "build")
    run_command(clone, "ageline", "forget", "Lina")
    assert parse_executed_stages(run_command(clone, "dvc", "repro", "build", PREFECT_API_URL=prefect_api_url)) == [
        "scan",
        "build",
    ]
    assert set(read_manifest(clone).index) == set(read_manifest(origin).query("person != 'Lina'").index)
    assert parse_executed_stages(run_command(clone, "dvc", "repro", "build")) == ["scan"]


@pytest.mark.slow
def test_samples_are_kept_when_urls_and_downloads_are_unavailable(synthetic_copy, prefect_api_url):
    table = pd.read_csv(synthetic_copy / "raw/extra/labels.csv")[1:]
    with serve_mock_site() as site:
        site.routes = {f"/{name}": (synthetic_copy / "raw/extra" / name).read_bytes() for name in table["file"]}
        table = table.assign(url=site.url + "/" + table["file"]).drop(columns="file")
        table.to_csv(synthetic_copy / "urls.csv", index=False)
        source_settings = "kind: urls, path: urls.csv, allow_hosts: 127.0.0.1"
        (synthetic_copy / "params.yaml").write_text(
            SYNTHETIC_WORKSPACE_PARAMS.replace("kind: table, path: raw/extra", source_settings)
        )
        run_build_command(synthetic_copy, prefect_api_url)
        before = read_manifest(synthetic_copy).query("source == 'extra'")
        site.routes = {f"/{table['url'].iloc[-1].rpartition('/')[2]}": b"\xff\xd8\xff a placeholder"}
        shutil.rmtree(synthetic_copy / "data/downloads")
        table.assign(age=table["age"] + 1)[1:].to_csv(synthetic_copy / "urls.csv", index=False)
        run_build_command(synthetic_copy, prefect_api_url)
    after = read_manifest(synthetic_copy).query("source == 'extra'")
    assert len(after) == len(before) - 1 == 5
    assert after["age"].equals(before.loc[after.index, "age"] + 1)


@pytest.mark.parametrize("pattern", ["clips/index.json", "manifest.parquet", "rejects.parquet", "faces/extra-*.tar"])
def test_forget_refuses_damaged_dataset(synthetic_copy, capsys, pattern):
    next((synthetic_copy / "data/dataset").glob(pattern)).unlink()
    before = read_directory_files(synthetic_copy / "data")
    assert run_in_process(synthetic_copy, "forget", "Lina") == 1
    assert "The data set is damaged" in capsys.readouterr().err
    assert read_directory_files(synthetic_copy / "data") == before
    assert not (synthetic_copy / "forgotten.txt").exists()


@pytest.mark.parametrize(
    "rename_indices", [random.Random(0).sample(range(13), 4), pytest.param(None, marks=pytest.mark.slow)]
)
def test_forget_completes_after_kill_at_any_rename(synthetic_copy, tmp_path, rename_indices):
    delete_raw_files(synthetic_copy)
    expected = shutil.copytree(synthetic_copy, tmp_path / "expected")
    assert run_in_process(expected, "forget", "3_10.JPG") == 0
    for index in rename_indices or itertools.count():
        root = shutil.copytree(synthetic_copy, tmp_path / str(index))
        if not run_until_rename(root, index, str(root), "forget", "3_10.JPG"):
            assert index > 12
            break
        assert run_in_process(root, "forget", "3_10.JPG") == 0
        assert read_directory_files(root) == read_directory_files(expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_build_completes_after_kill_at_any_rename(synthetic_copy, tmp_path, prefect_api_url, seed):
    """The raw files are absent, so samples that the killed build loses cannot be rebuilt."""
    delete_raw_files(synthetic_copy)
    (synthetic_copy / "params.yaml").write_text(SYNTHETIC_WORKSPACE_PARAMS + "shards: {samples: 2}\n")
    (synthetic_copy / "corrections.csv").write_text("source,origin,age\nnamed,0_10.jpg,11\n")
    expected = shutil.copytree(synthetic_copy, tmp_path / "expected")
    run_build_command(expected, prefect_api_url)
    path_substring, rename_count = ("/metrics/", 2) if seed == 0 else ("/data/dataset/", 14)
    assert run_until_rename(
        synthetic_copy,
        random.Random(seed).randrange(rename_count),
        path_substring,
        "build",
        PREFECT_API_URL=prefect_api_url,
    )
    run_build_command(synthetic_copy, prefect_api_url)
    assert read_build_outputs(synthetic_copy) == read_build_outputs(expected)


def test_similar_names_keep_their_labels_and_nan_is_a_name(synthetic_build):
    assert list_people(synthetic_build) >= {
        (source, name) for source, names in SYNTHETIC_PEOPLE_BY_SOURCE.items() for name in names
    }


@pytest.mark.parametrize(
    ("query", "removed"),
    [
        ("lina", {("named", "Lina")}),
        ("named:AB", {("named", "AB")}),
        ("AB", {("named", "AB"), ("extra", "AB")}),
        ("Nan", {("named", "Nan")}),
    ],
)
def test_forget_removes_only_named_person(synthetic_copy, query, removed):
    before = list_people(synthetic_copy)
    assert run_in_process(synthetic_copy, "forget", query) == 0
    assert before - list_people(synthetic_copy) == removed
    denied = set()
    for source, person in before:
        try:
            Denylist(Workspace(synthetic_copy)).check_input(source, "a later photo.jpg", person)
        except Rejected:
            denied.add((source, person))
    assert denied == removed
    assert len(ShardReader(synthetic_copy / "data/dataset")) == 16 - 2 * len(removed)


def test_forget_suggests_fuzzy_match_without_deleting_it(synthetic_copy, capsys):
    assert run_in_process(synthetic_copy, "forget", "Ann-Éxample") == 1
    assert "Did you mean 'Ann Example'" in capsys.readouterr().err


def test_denylist_of_released_version_still_applies(workspace):
    workspace.denylist_path.write_text(f"2026-12-01 person:{hash_json('annexample')[:24]}\n")
    with pytest.raises(Rejected):
        Denylist(workspace).check_input("any", "a.jpg", "Ann Example")


def test_forget_migrates_downloads_and_deletes_only_matches(synthetic_copy):
    photo = (synthetic_copy / "raw/named/1_10.jpg").read_bytes()
    video_metadata = json.dumps({"sha256": hash_bytes(b"video"), "listing": {"url": "https://example.org/a"}})
    unrelated_downloads = {
        f"videos/{'a' * 32}/video.json": video_metadata,
        f"videos/{'a' * 32}/a.mp4": "video",
        "references/a": "photo",
    }
    matching_downloads = {"references/b": photo, f"downloads/old/cc/{'c' * 32}": photo}
    write_files(
        synthetic_copy / ".cache", unrelated_downloads | matching_downloads | {f"downloads/old/dd/{'d' * 32}": "photo"}
    )
    write_files(synthetic_copy / "data/downloads", {"photos/.DS_Store": ""})
    assert run_in_process(synthetic_copy, "forget", "Lina") == 0
    shutil.rmtree(synthetic_copy / ".cache")
    remaining_files = read_directory_files(synthetic_copy / "data/downloads").keys() - {
        "photos/old/index.sqlite",
        "photos/.DS_Store",
    }
    assert remaining_files == {*unrelated_downloads, f"photos/old/dd/{'d' * 32}"}


def test_metrics_contain_no_hash_of_name_or_origin(synthetic_build):
    text = b"".join(read_directory_files(synthetic_build / "metrics").values()).decode()
    manifest = read_manifest(synthetic_build).dropna(subset="person")
    for key, row in manifest.iterrows():
        identifiers = (row["group"], hash_json(get_fuzzy_identity_key(row["source"], row["person"])), key[-16:])
        assert not [identifier for identifier in identifiers if identifier[:10] in text]
        assert hash_denylist_origin(row["source"], row["origin"])[-10:] not in text
    source_provenances = json.loads((synthetic_build / "data/dataset/provenance.json").read_text())["sources"].values()
    assert all(len(source["salt"]) == 32 and source["salt"] not in text for source in source_provenances)


def test_report_does_not_overwrite_without_flag(synthetic_copy, capsys):
    (synthetic_copy / "notes.html").write_text("notes")
    assert run_in_process(synthetic_copy, "report", "-o", "notes.html") == 1
    assert "--overwrite" in capsys.readouterr().err
    assert (synthetic_copy / "notes.html").read_text() == "notes"
    assert run_in_process(synthetic_copy, "report", "-o", "notes.html", "--overwrite") == 0
    assert "<html" in (synthetic_copy / "notes.html").read_text()


def test_usage_error_escapes_control_characters(capsys):
    with pytest.raises(SystemExit):
        main(["why", "a.jpg", "\x1b[2Jb.jpg"])
    assert r"unrecognized arguments: \x1b[2Jb.jpg" in capsys.readouterr().err


def test_build_log_escapes_control_characters(workspace, capsys):
    workspace.params_path.write_text('sources: {a: {kind: table, path: "\\e[2Ja\\u202e.csv", optional: true}}')
    assert run_in_process(workspace.root, "build") == 0
    assert r"\x1b[2Ja\u202e.csv does not exist" in capsys.readouterr().err


def test_forgotten_persons_correction_may_be_deleted_without_raw_files(synthetic_copy):
    workspace = Workspace(synthetic_copy)
    params = load_params(synthetic_copy / "params.yaml")
    header = "source,origin,who,gender\n"
    other_row = "named,,Nan,f\n"
    workspace.corrections_path.write_text(f"{header}{other_row}named,,Lina,f\nnamed,1_10.jpg,,f\n")
    provenance = load_provenance(workspace.dataset_directory)
    provenance.sources["named"].corrections = Corrections(workspace, "named").hash_cells()
    (workspace.dataset_directory / PROVENANCE_FILE).write_text(provenance.model_dump_json())
    delete_raw_files(synthetic_copy)
    assert run_in_process(synthetic_copy, "forget", "Lina") == 0
    workspace.corrections_path.write_text(header + other_row)
    collector = CarryOverCollector(workspace, params, "cpu")
    collector.add_source("named")
    assert {item.label.person for item, _ in collector.faces} == set(SYNTHETIC_PEOPLE_BY_SOURCE["named"]) - {"Lina"}
    workspace.corrections_path.write_text(header)
    with pytest.raises(AgelineError, match="a correction was deleted"):
        CarryOverCollector(workspace, params, "cpu").add_source("named")


def carry_over_rows(root, source, kind, *lines):
    """Replace the source's directory by a table without its files, and return the labels that are carried over."""
    workspace = Workspace(root)
    shutil.rmtree(root / "raw" / source)
    write_files(root / "raw" / source, {"labels.csv": "\n".join(lines)})
    listing = collect_test_source(workspace, kind, f"raw/{source}", source)
    collector = CarryOverCollector(workspace, load_params(workspace.params_path), "cpu")
    collector.add_unavailable_samples(source, listing, listing.rejects)
    return [(item.label.age, item.label.person) for item, _ in collector.faces]


def test_carry_over_refuses_label_of_another_face_in_same_file(synthetic_copy):
    box_xyxy = read_manifest(synthetic_copy).query("source == 'named' and origin == '1_10.jpg'")["box_xyxy"].item()
    header = "file,age,person,box"
    other_row = "1_10.jpg,60,AB,900 0 990 90"
    published_row = f"1_10.jpg,10,Lina,{format_landmarks(box_xyxy)}"
    assert carry_over_rows(synthetic_copy, "named", "table", header, published_row, other_row) == [(10, "Lina")]
    with pytest.raises(AgelineError, match=r"the rows of 1_10\.jpg have changed"):
        carry_over_rows(synthetic_copy, "named", "table", header, other_row, published_row)
    with pytest.raises(AgelineError, match=r"1_10\.jpg now selects another face"):
        carry_over_rows(synthetic_copy, "named", "table", header, other_row)


def test_carry_over_refuses_clip_outside_row_section(synthetic_copy):
    header = "file,person,birth_year,interview_year,start,end"
    row = "talk.mp4,Di Example,1980,2010"
    assert carry_over_rows(synthetic_copy, "talks", "interviews", header, f"{row},0,5") == [(30, "Di Example")]
    for section in ("3,5", "0,0.1"):
        with pytest.raises(AgelineError, match=r"talk\.mp4 now selects another face or section"):
            carry_over_rows(synthetic_copy, "talks", "interviews", header, f"{row},{section}")


def test_partial_copy_of_source_without_table_is_refused(synthetic_build):
    workspace = Workspace(synthetic_build)
    source = Source(kind="pattern", path="raw/named", pattern="*_{age}")
    check_file_count(workspace, "named", source, 8)
    with pytest.raises(AgelineError, match="has 10 published samples, but only 7 inputs"):
        check_file_count(workspace, "named", source, 7)
    check_file_count(workspace, "named", source.model_copy(update={"max_loss": 1}), 1)


def test_only_single_table_may_list_far_fewer_inputs(synthetic_build):
    workspace = Workspace(synthetic_build)
    assert collect_test_source(workspace, "table", "raw/named").has_single_table
    assert not collect_test_source(workspace, "table", "raw/named", labels="*.csv").has_single_table


def test_shards_of_another_commit_are_not_carried_over(synthetic_copy):
    workspace = Workspace(synthetic_copy)
    lock = "stages: {build: {outs: [{path: data/dataset, md5: abc.dir}]}}"
    write_files(synthetic_copy, {"dvc.lock": lock, ".dvc/config": '[remote "store"]\nurl = store\n'})
    assert run_in_process(synthetic_copy, "forget", "Lina") == 0
    check_shards_pulled(workspace, "named")
    with (synthetic_copy / "metrics/detail/dataset/named.csv").open("a") as input_index_file:
        input_index_file.write("0123456789,train,0123456789ab,0123.0123,0\n")
    with pytest.raises(AgelineError, match="Run `dvc pull`"):
        check_shards_pulled(workspace, "named")


def test_carry_over_refuses_dataset_without_manifest(synthetic_copy):
    (synthetic_copy / "data/dataset/manifest.parquet").unlink()
    with pytest.raises(AgelineError, match="The data set is damaged"):
        carry_over_rows(synthetic_copy, "named", "table", "file,age", "1_10.jpg,10")


def test_splits_without_recorded_settings_are_kept(synthetic_copy):
    (synthetic_copy / "metrics/detail/dataset/settings.json").unlink()
    decisions = load_committed_decisions(Workspace(synthetic_copy), load_params(synthetic_copy / "params.yaml"))
    assert Counter(assignment.split for assignment in decisions.assignments.values()) == Counter(
        read_manifest(synthetic_copy)["split"]
    )


def test_second_migration_keeps_the_photos_of_both_indexes(workspace):
    job_ids = ("a" * 32, "b" * 32)
    for job_id in job_ids:
        with DownloadStore(workspace.cache_directory / "downloads/web") as store:
            store.save_photo(job_id, job_id.encode())
        migrate_downloads(workspace)
    with DownloadStore(workspace.downloads_directory / "photos/web") as store:
        assert [store.get_photo(job_id).read().decode() for job_id in job_ids] == list(job_ids)
