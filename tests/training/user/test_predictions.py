"""`ageline evaluate --predictions`, on shards in which each crop's gray level equals its age."""

import json

import pandas as pd
import pytest

from ageline.cli.main import main
from ageline.datasets.publishing.publish import write_rejects
from ageline.schemas.reasons import Reason, RejectRecord
from support.commands import commit_all_files, run_command
from support.samples import create_protocol_samples, write_dataset


@pytest.fixture
def manifest(workspace, monkeypatch):
    monkeypatch.chdir(workspace.root)
    workspace.params_path.write_text("methods: []\nscoring: {min_groups: 50}\n")
    write_dataset(workspace.dataset_directory, create_protocol_samples())
    return pd.read_parquet(workspace.dataset_directory / "manifest.parquet")


@pytest.fixture
def run_evaluate(workspace, manifest, capsys):
    def run_evaluate(table, name="mine"):
        """Return the metrics, or None if the command fails, and its output."""
        (workspace.root / "p.csv").write_text(table if isinstance(table, str) else table.to_csv(index=False))
        has_failed = main(["evaluate", "--predictions", "p.csv", "--name", name])
        output = "".join(capsys.readouterr())
        return None if has_failed else json.loads(workspace.get_metrics_path(name).read_text()), output

    return run_evaluate


def shift_ages(manifest, years):
    return manifest[["key"]].assign(age=manifest["age"] + years)


def test_only_test_splits_are_scored_unless_rows_are_out_of_fold(run_evaluate, manifest):
    test_counts = manifest.query("split == 'test'")["source"].value_counts().to_dict()
    metrics, output = run_evaluate(shift_ages(manifest, -2))
    assert {source: (scores["n"], scores["mae"]) for source, scores in metrics.items()} == {
        source: (test_counts[source], 2) for source in ("held", "large", "small")
    }
    assert "small is scored on its test split only" in output
    metrics, _ = run_evaluate(shift_ages(manifest, -2).assign(out_of_fold=True))
    assert (metrics["small"]["n"], metrics["large"]["n"]) == (60, test_counts["large"])


def test_every_way_to_name_samples_gives_same_scores(run_evaluate, manifest):
    expected, _ = run_evaluate(shift_ages(manifest, 1.5))
    estimates = manifest["age"] + 1.5
    by_origin = pd.DataFrame(
        {"Source": manifest["source"].str.upper(), "File": "./" + manifest["origin"], "Age": estimates}
    )
    assert run_evaluate("My model\n\n" + by_origin.to_csv(index=False, sep=";", decimal=","))[0] == expected
    assert run_evaluate(manifest[["key", "age"]].assign(prediction=estimates))[0] == expected
    metrics, output = run_evaluate(shift_ages(manifest, 1.5).to_csv(index=False) + "rejected-input,3\n")
    assert metrics == expected
    assert "1 rows name no sample" in output


@pytest.mark.parametrize(
    ("edit_table", "message"),
    [
        (lambda table: table.iloc[1:], "lacks an age for 1 of the 10 test samples of held, such as"),
        (lambda table: table.assign(age=table["age"].shift()), "lacks an age for 1 of the 10"),
        (lambda table: pd.concat([table, table.iloc[:1].assign(age=99)]), "has another age in line 2"),
        (lambda table: table.assign(age="20-30"), "cell B2 (line 2, column 'age'): '20-30' is not one age"),
        (lambda table: table.assign(age="inf"), "'inf' is not one age"),
        (lambda table: table.assign(my_model=3), "holds the labels. If 'my_model'"),
        (lambda table: table.assign(key="x"), "None of the 10 rows"),
        (lambda table: table.assign(out_of_fold="maybe"), "must be true or false"),
        (lambda table: table.rename(columns={"age": "output"}), "It needs `age`, and either `key`"),
    ],
)
def test_invalid_table_names_cause_and_writes_nothing(run_evaluate, manifest, workspace, edit_table, message):
    metrics, output = run_evaluate(edit_table(shift_ages(manifest.query("source == 'held'"), 0)))
    assert metrics is None
    assert message in output
    assert not (workspace.root / "metrics").exists()


@pytest.mark.parametrize("name", ["dldl", "dataset", "../x", "dldl-curves", "own"])
def test_name_cannot_overwrite_other_metrics(run_evaluate, manifest, workspace, name):
    (workspace.root / "metrics").mkdir()
    workspace.get_metrics_path("own").write_text("{}")
    assert run_evaluate(shift_ages(manifest, 0), name)[0] is None
    assert [path.name for path in (workspace.root / "metrics").iterdir()] == ["own.json"]


def test_fixed_test_split_is_required_but_other_sources_are_not(run_evaluate, manifest):
    assert "10 of the 10 test samples of held" in run_evaluate(shift_ages(manifest.query("source != 'held'"), 1))[1]
    assert list(run_evaluate(shift_ages(manifest.query("source == 'held'"), 1))[0]) == ["held"]


def test_rejected_inputs_of_fixed_splits_are_counted_beside_score(run_evaluate, manifest, workspace):
    outcomes = [
        (Reason.NO_FACE, "test"),
        (Reason.UNREADABLE, "test"),
        (Reason.NO_FACE, "train"),
        (Reason.LEAK, "train"),
    ]
    rejects = [RejectRecord("held", "a.jpg", reason, "", split=split) for reason, split in outcomes]
    write_rejects(workspace.dataset_directory / "rejects.parquet", rejects)
    metrics, _ = run_evaluate(shift_ages(manifest, 0))
    assert [metrics["held"][key] for key in ("n", "n_rejected", "n_no_face", "n_leaks")] == [10, 2, 1, 1]
    assert "n_rejected" not in metrics["large"]


def test_diff_reports_better_and_worse_predictions(run_evaluate, manifest, workspace, capsys):
    run_command(workspace.root, "git", "init", "--quiet")
    run_evaluate(shift_ages(manifest, 4))
    commit_all_files(workspace.root)
    for years, verdict, exit_status in ((4, "unchanged", 0), (0, "better", 0), (30, "worse", 1)):
        run_evaluate(shift_ages(manifest, years))
        assert main(["diff", "--check"]) == exit_status
        output = capsys.readouterr().out
        assert verdict in output.splitlines()[0]
        assert "Other metrics" not in output
