import json

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt

from ageline.datasets.publishing.input_index import InputStatus
from ageline.reports import markdown
from ageline.reports.dataset_card import AGE_BASIS_DESCRIPTIONS
from ageline.reports.diff.changes import SampleChanges, compute_sample_changes
from ageline.reports.diff.review import compare_revisions
from ageline.reports.diff.revision import Revision
from ageline.reports.diff.scores import compute_paired_difference
from ageline.reports.html.page import REASONS_BY_FUNNEL_STEP
from ageline.schemas.errors import AgelineError
from ageline.schemas.reasons import Reason
from ageline.schemas.record import MANIFEST_COLUMNS
from ageline.schemas.workspace import Workspace
from support.files import write_files


def create_error_table(errors, groups):
    return pd.DataFrame({"group": groups, "error_years": errors})


@pytest.mark.parametrize(("person_count", "photos_per_person"), [(4, 1), (12, 20), (80, 2)])
def test_false_positive_rate_is_low(person_count, photos_per_person):
    """A person's photos have the same error, so a bootstrap over photos would underestimate the margin of error."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(person_count), photos_per_person)
    false_positive_count = 0
    for _ in range(80):
        old = create_error_table(5 + rng.normal(size=person_count)[groups], groups)
        new = create_error_table(5 + rng.normal(size=person_count)[groups], groups)
        difference = compute_paired_difference("error_years", old, new, [0, 0])
        false_positive_count += abs(difference.change) > difference.margin_of_error
    assert 1 <= false_positive_count <= 9


def test_paired_test_detects_small_shift_unless_within_seed_noise():
    groups = np.arange(300)
    old = create_error_table(np.random.default_rng(0).exponential(5, 300), groups)
    new = old.assign(error_years=old["error_years"] + 0.1)
    with_zero_sd = compute_paired_difference("error_years", old, new, [0, 0])
    with_known_sd = compute_paired_difference("error_years", old, new, [0.05, 0.05])
    with_unknown_sd = compute_paired_difference("error_years", old, new, [None, None])
    assert with_zero_sd.margin_of_error < with_zero_sd.change == pytest.approx(0.1)
    assert with_known_sd.margin_of_error == pytest.approx(1.968 * 0.05 * 2**0.5, rel=0.01)
    assert with_unknown_sd.margin_of_error > 0.5


def test_input_status_changes_are_classified():
    changes = SampleChanges()
    kept_status = InputStatus("id", "train", "k", "a.l")
    for old, new in [
        (kept_status, kept_status),
        (None, kept_status),
        (None, InputStatus("id", "no_face")),
        (kept_status, None),
        (kept_status, InputStatus("id", "blurred")),
        (InputStatus("id", "blurred"), kept_status),
        (InputStatus("id", "blurred"), InputStatus("id", "no_face")),
        (kept_status, InputStatus("id", "train", "k2", "b.l")),
        (kept_status, InputStatus("id", "test", "k", "b.l2")),
    ]:
        changes.add_change("a", old, new)
    assert [row[1:] for row in changes.iter_rows()] == [
        ("added", "2", "1 rejected as no_face, 1 to train"),
        ("removed", "1", "1 from train"),
        ("now rejected", "1", "1 from train to blurred"),
        ("now kept", "1", "1 from blurred to train"),
        ("other reason", "1", "1 from blurred to no_face"),
        ("other file", "1", "1 in train"),
        ("relabelled", "1", "1 in test"),
        ("moved", "1", "1 from train to test"),
    ]
    assert changes.relabeled_keys == {"k"}


def create_revision(directory, errors, labels, params_yaml="{}", seed_sd=0.01):
    """Write a revision with one dldl test sample for each of `errors`. It has no scores if all `errors` are equal."""
    keys = [f"{index:012d}" for index in range(len(errors))]
    error_table = pd.DataFrame({"set": "a", "key": keys, "group": keys, "error_years": errors})
    input_index_rows = "".join(f"{key},test,{key},{label},0\n" for key, label in zip(keys, labels, strict=True))
    scores = {"a": {"mae": np.mean(errors), "mae_seed_sd": seed_sd}} if len(set(errors)) > 1 else {}
    files = {"dldl/errors.csv": error_table.to_csv(index=False), "dldl/scores.json": json.dumps(scores)}
    files |= {"dataset/a.csv": f"id,fate,key,label,fold\n{input_index_rows}", "dataset/scores.json": "{}"}
    write_files(directory, {f"metrics/detail/{name}": text.encode() for name, text in files.items()})
    (directory / "params.yaml").write_text(params_yaml)
    return Revision(directory.name, Workspace(directory))


def test_changed_labels_are_not_regression(tmp_path):
    errors = np.arange(100.0) % 7
    old = create_revision(tmp_path / "old", errors, "x" * 100)
    larger_errors = errors + 20 * (np.arange(100) < 30)
    with_same_labels = create_revision(tmp_path / "same", larger_errors, "x" * 100)
    assert not compare_revisions(old, with_same_labels).passes_check
    with_changed_labels = create_revision(tmp_path / "relabelled", larger_errors, "y" * 30 + "x" * 70)
    assert compare_revisions(old, with_changed_labels).passes_check
    with_added_genders = create_revision(tmp_path / "with genders", larger_errors, ["x.new"] * 100)
    assert not compare_revisions(old, with_added_genders).passes_check
    with_large_seed_sd = create_revision(tmp_path / "erratic", larger_errors, "x" * 100, seed_sd=9)
    assert not compare_revisions(old, with_large_seed_sd).passes_check


@pytest.mark.parametrize("relative_path", ["dldl/scores.json", "dldl/errors.csv", "dataset/a.csv"])
def test_damaged_revision_is_reported(tmp_path, relative_path):
    old = create_revision(tmp_path / "old", [1, 2], "xx")
    new = create_revision(tmp_path / "new", [1, 2], "xx")
    (tmp_path / "old/metrics/detail" / relative_path).write_text('<<<<<<< HEAD\na\n=======\n"b,c')
    with pytest.raises(AgelineError, match=f"{relative_path} is missing or damaged in old"):
        compare_revisions(old, new)


@pytest.mark.parametrize(("errors", "labels"), [([0, 0], "xx"), ([5, 6], "yy")], ids=["lost", "not comparable"])
def test_lost_or_incomparable_score_needs_acceptance(tmp_path, errors, labels):
    old = create_revision(tmp_path / "old", [1, 2], "xx")
    new = create_revision(tmp_path / "new", errors, labels, "dldl: {epochs: 1}")
    assert "--accept dldl" in compare_revisions(old, new).findings[-1]
    assert [compare_revisions(old, new, [name]).passes_check for name in ("dcp", "dldl", "all")] == [False, True, True]


def test_acceptance_does_not_cover_regression(tmp_path):
    errors = np.arange(100.0) % 7
    old = create_revision(tmp_path / "old", errors, "x" * 100)
    new = create_revision(tmp_path / "new", errors + 5, "x" * 100)
    assert not compare_revisions(old, new, ["all"]).passes_check


@pytest.mark.parametrize("relative_path", ["mine.json", "detail/mine/mine.json"])
def test_unknown_metrics_file_is_listed(tmp_path, relative_path):
    old = create_revision(tmp_path / "old", [1, 2], "xx")
    new = create_revision(tmp_path / "new", [1, 2], "xx")
    write_files(tmp_path, {f"new/metrics/{relative_path}": '{"test": {"mae": 99}}'})
    assert compare_revisions(old, new).passes_check
    write_files(tmp_path, {f"old/metrics/{relative_path}": '{"test": {"mae": 13.6}}'})
    assert compare_revisions(old, new).sections[-1].table[1:] == [(relative_path, "test.mae", "13.6", "99")]
    assert not compare_revisions(old, new).passes_check
    assert compare_revisions(old, new, ["mine"]).passes_check


@pytest.mark.parametrize(("shift_years", "should_pass"), [(0.1, True), (1, False)])
def test_other_platform_widens_margin_of_error(tmp_path, shift_years, should_pass):
    errors = np.arange(100.0) % 7
    old = create_revision(tmp_path / "old", errors, "x" * 100)
    new = create_revision(tmp_path / "new", errors + shift_years, "x" * 100)
    assert not compare_revisions(old, new).passes_check
    write_files(tmp_path, {"new/metrics/detail/dldl/platform.json": '{"device": "cuda"}'})
    assert compare_revisions(old, new).passes_check == should_pass


def test_input_index_of_released_version_is_compared_by_key(tmp_path):
    old = create_revision(tmp_path / "old", [1, 2], "xx")
    new = create_revision(tmp_path / "new", [1, 2], "xx")
    input_indexes = {
        "old": "id,fate,key,label\n1,test,k1,a.b\n2,train,k2,a.b\n3,no_face,,\n",
        "new": "id,fate,key,label,fold\n4,test,k1,c.d,0\n5,blurred,k2,,\n6,no_face,k3,,\n",
    }
    write_files(tmp_path, {f"{name}/metrics/detail/dataset/a.csv": text for name, text in input_indexes.items()})
    assert list(compute_sample_changes(old, new).iter_rows()) == [("a", "now rejected", "1", "1 from train to blurred")]


def test_markdown_table_escapes_any_text():
    rng = np.random.default_rng(0)
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    fragments = [*"\\`*_[]()<>|&~$#!@:/. a1", "<b>", "&amp;", "http://a.b", "\n", "__", "no_face"]
    for _ in range(500):
        text = "".join(rng.choice(fragments, 8))
        table = markdown.disable_autolinks(markdown.format_markdown_table([["a"], [text]]))
        _, cell = (token for token in parser.parse(table) if token.type == "inline")
        assert {child.type for child in cell.children} <= {"text"}
        assert "".join(child.content for child in cell.children).replace("\u2060", "") == " ".join(text.split())


def test_report_and_card_cover_every_reason_and_age_basis():
    assert sorted(" ".join(REASONS_BY_FUNNEL_STEP.values()).split()) == sorted(Reason)
    age_basis_column = next(column for column in MANIFEST_COLUMNS if column.name == "age_basis")
    assert tuple(AGE_BASIS_DESCRIPTIONS) == age_basis_column.values


@pytest.mark.parametrize("name", ["dldl", "mine"])
def test_deselected_method_is_not_lost(tmp_path, name):
    old = create_revision(tmp_path / "old", [1, 2], "xx", f"methods: [{name}]")
    directory = old.workspace.get_detail_directory("dldl").rename(old.workspace.get_detail_directory(name))
    (directory / "platform.json").write_text("{}")
    assert not compare_revisions(
        old, create_revision(tmp_path / "lost", [0, 0], "xx", f"methods: [{name}]")
    ).passes_check
    assert compare_revisions(old, create_revision(tmp_path / "new", [0, 0], "xx", "methods: []")).passes_check
