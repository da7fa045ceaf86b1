"""`ageline diff` on a real Git history: each commit was built, trained and scored by `dvc repro`."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from ruamel.yaml import YAML

from ageline.schemas.config import create_round_trip_yaml
from support.commands import commit_all_files, run_command
from support.paths import REPOSITORY_ROOT

pytestmark = pytest.mark.slow


def edit_yaml(path, modify):
    values = create_round_trip_yaml().load(path)
    modify(values)
    YAML().dump(values, path)


@pytest.fixture(scope="module")
def repository(tmp_path_factory, prefect_api_url):
    """A clone without the data, with a tag for each change to `base`."""
    directory = tmp_path_factory.mktemp("history")
    root = directory / "origin"
    run_command(directory, "ageline", "init", root, "--sample", "--methods", "dldl")
    params_path = root / "params.yaml"
    table_path = root / "data/raw/sample/portraits/labels.csv"
    sources = YAML(typ="safe").load(params_path)["sources"]
    original_labels = table_path.read_bytes()
    edit_yaml(params_path, lambda values: values.update(sources={"portraits": sources["portraits"]}))
    stage_names = ("scan", "build", "train-dldl", "evaluate-dldl")
    edit_yaml(
        root / "dvc.yaml", lambda values: values.update(stages={name: values["stages"][name] for name in stage_names})
    )

    def commit_tagged_run(tag):
        run_command(root, "dvc", "repro", PREFECT_API_URL=prefect_api_url)
        commit_all_files(root)
        run_command(root, "git", "tag", tag)
        run_command(root, "git", "checkout", "base", "params.yaml")

    commit_tagged_run("base")
    training_origins = pd.read_parquet(root / "data/dataset/manifest.parquet").query("split != 'test'")["origin"]
    edit_yaml(params_path, lambda values: values["dldl"].update(seed=100))
    commit_tagged_run("reseeded")

    rows = pd.read_csv(table_path, dtype=str)
    shuffle_mask = rows["file"].isin(training_origins) & rows["file"].str.startswith("p")
    rows.loc[shuffle_mask, "age"] = np.random.default_rng(0).permutation(rows.loc[shuffle_mask, "age"])
    rows.to_csv(table_path, index=False)
    commit_tagged_run("shuffled")

    table_path.write_bytes(original_labels)
    edit_yaml(params_path, lambda values: values["sources"].update(albums=sources["albums"]))
    commit_tagged_run("added")
    run_command(directory, "git", "clone", "--quiet", root, "clone")
    return directory / "clone"


@pytest.fixture
def repository_copy(repository, tmp_path):
    return shutil.copytree(repository, tmp_path / "clone")


def parse_verdict(output, title, metric_name):
    return re.split(r"  +", re.search(rf"^  dldl +{title} +{metric_name} .*", output, re.MULTILINE)[0])[-1]


def test_seed_change_is_reported_as_noise(repository):
    output = run_command(repository, "ageline", "diff", "base", "reseeded", "--check")
    assert output.startswith("Scores from base")
    assert re.search(r"dldl.seed +0 +100", output)
    assert "Samples\n  No change." in output
    assert [parse_verdict(output, "portraits", metric_name) for metric_name in ("mae", "f_score")] == [
        "within noise"
    ] * 2


def test_shuffled_labels_are_regression_and_their_repair_is_not(repository):
    output = run_command(repository, "ageline", "diff", "base", "shuffled", "--check", expect_failure=True)
    assert output.startswith("Regression.")
    assert re.search(r"portraits +relabelled +\d+ +\d+ in train, \d+ in val\n", output)
    assert parse_verdict(output, "portraits", "mae") == "worse"
    assert (
        parse_verdict(run_command(repository, "ageline", "diff", "shuffled..base", "--check"), "portraits", "mae")
        == "better"
    )


def test_added_source_changes_test_set(repository):
    output = run_command(repository, "ageline", "diff", "base", "added", "--check")
    assert output.startswith("The test set changed")
    assert re.search(r"albums +added +150 ", output)
    assert parse_verdict(output, "albums", "mae") == "new"
    assert parse_verdict(output, "portraits", "mae") in ("better", "within noise")
    markdown = run_command(repository, "ageline", "diff", "base", "added", "--markdown")
    assert markdown.startswith("**The test set changed")
    assert "\n| albums | added | 150 | " in markdown


def test_fresh_clone_is_current_with_any_line_endings(repository, tmp_path):
    run_command(tmp_path, "git", "clone", "--config", "core.autocrlf=true", repository, ".")
    for directory, revision_range in ((repository, "HEAD...HEAD"), (tmp_path, "HEAD")):
        assert "4 unchanged" in run_command(directory, "ageline", "diff", revision_range, "--check")


@pytest.mark.parametrize(
    ("path", "old", "new", "cause_pattern"),
    [
        ("params.yaml", "min_face_px: 24", "min_face_px: 25", "build +the setting clean changed"),
        ("dvc.yaml", "train dldl", "train dcp", "train-dldl +its command"),
        ("corrections.csv", "", "file,age\na.jpg,3\n", "build +corrections.csv"),
        ("sources.lock.json", '"albums": "', '"albums": "0', "build +sources changed"),
        ("metrics/dldl.json", '"mae": ', '"mae": -', "evaluate-dldl +metrics/dldl.json is not"),
        ("metrics/detail/dldl/errors.csv", "albums,", "albums,0", "evaluate-dldl +metrics/detail/dldl is not"),
        ("metrics/detail/dataset/indexes.json", '"faces": "', '"faces": "0', "train-dldl +data/dataset/faces"),
    ],
)
def test_change_without_rerun_is_stale(repository_copy, path, old, new, cause_pattern):
    (repository_copy / path).touch()
    (repository_copy / path).write_text((repository_copy / path).read_text().replace(old, new, 1))
    commit_all_files(repository_copy)
    assert re.search(
        cause_pattern, run_command(repository_copy, "ageline", "diff", "HEAD~1", "HEAD", "--check", expect_failure=True)
    )


def test_code_change_marks_only_importing_stages_stale(repository_copy):
    for package in ("cli", "datasets", "flows", "reports", "schemas", "training"):
        shutil.copytree(
            REPOSITORY_ROOT / package, repository_copy / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    with (repository_copy / "training/dldl/evaluate.py").open("a") as source_file:
        source_file.write("EDITED = True\n")
    commit_all_files(repository_copy)
    output = run_command(repository_copy, "ageline", "diff", "HEAD~1", "HEAD", "--check", expect_failure=True)
    assert re.findall(r"(\S+) +its code changed", output) == ["evaluate-dldl"]


def test_workspace_may_be_repository_subdirectory(repository_copy):
    names = run_command(repository_copy, "git", "ls-tree", "--name-only", "HEAD").split()
    (repository_copy / "fä ces").mkdir()
    run_command(repository_copy, "git", "mv", *names, "fä ces")
    commit_all_files(repository_copy)
    assert "4 unchanged" in run_command(repository_copy / "fä ces", "ageline", "diff", "HEAD", "HEAD", "--check")
    assert "4 new" in run_command(repository_copy / "fä ces", "ageline", "diff", "HEAD~1")
    assert "no commit 'mian'" in run_command(repository_copy / "fä ces", "ageline", "diff", "mian", expect_failure=True)
