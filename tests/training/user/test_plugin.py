"""The walk-through of docs/own-models.md, on shards in which each crop's gray level equals its age."""

import json
import re

import pandas as pd
import pytest

from ageline.cli.main import main
from support.commands import read_method_scores, run_command
from support.files import write_files
from support.paths import REPOSITORY_ROOT
from support.samples import PROTOCOL_SOURCES_YAML, create_protocol_samples, create_sample_record, write_dataset

CODE_BY_LANGUAGE = dict(
    re.findall(r"```(\w+)\n(.*?)```", (REPOSITORY_ROOT / "docs/own-models.md").read_text(), re.DOTALL)
)
METHOD_CODE = CODE_BY_LANGUAGE["python"]
# Its estimate is 0 for a gray level that it has been trained or validated on, and 1 for any other.
MEMORIZING_CODE = """
import numpy as np
from ageline.training.age_method import AgeMethod

class Memory(AgeMethod):
    def fit(self, train, val):
        return {"levels": np.array([face["image"].mean() for faces in (train, val) for face in faces])}

    def predict(self, weights, images):
        return [image.mean() not in weights["levels"] for image in images]
"""


@pytest.fixture(autouse=True)
def root(workspace, monkeypatch):
    monkeypatch.chdir(workspace.root)
    write_dataset(workspace.dataset_directory, create_protocol_samples())
    params_text = f"{PROTOCOL_SOURCES_YAML}methods: [ridge]\nscoring: {{min_groups: 50}}\n"
    return write_files(workspace.root, {"methods/ridge.py": METHOD_CODE, "params.yaml": params_text})


def train_and_evaluate(root):
    assert [main([step, "ridge"]) for step in ("train", "evaluate")] == [0, 0]
    return read_method_scores(root, "ridge")


def test_documented_method_gets_stages_settings_scores_and_report(root):
    assert len(METHOD_CODE.splitlines()) < 60
    assert main(["upgrade"]) == 0
    assert "  penalty: 1.0  # Weight of the L2 penalty.\n" in (root / "params.yaml").read_text()
    assert re.findall(r"^  ((?:train|evaluate)-\w+):", (root / "dvc.yaml").read_text(), re.MULTILINE) == [
        "train-ridge",
        "evaluate-ridge",
    ]
    scores = train_and_evaluate(root)
    assert {source: metrics["n"] for source, metrics in scores.items() if source != "large"} == {
        "held": 10,
        "small": 60,
    }
    assert all(metrics["mae"] < 1 < metrics["baseline_mae"] for metrics in scores.values())
    assert main(["evaluate", "--predictions", "data/predictions/ridge.parquet", "--name", "again"]) == 0
    for source, metrics in read_method_scores(root, "again").items():
        assert (metrics["mae"], metrics["test_fingerprint"]) == (
            scores[source]["mae"],
            scores[source]["test_fingerprint"],
        )
    assert main(["report"]) == 0
    assert 'id="ridge"' in (root / "data/report.html").read_text()
    assert f"{scores['held']['mae']:.2f}" in (root / "models/ridge.md").read_text()


@pytest.mark.parametrize("sources", ["null", "[large]", "[small]"])
def test_no_scored_person_is_trained_on(root, workspace, sources):
    """Each group has a gray level of its own, which its photos and clips share across sources."""
    samples = create_protocol_samples()
    train_sample = next(sample for sample in samples if sample.split == "train")
    clip_fields = {"modality": "clips", "source": "talks", "frames": 1, "group": train_sample.group}
    samples.append(create_sample_record(999, **clip_fields, fold=train_sample.fold))
    levels = {group: index for index, group in enumerate(sorted({sample.group for sample in samples}))}
    for sample in samples:
        vars(sample).update(age=1.0, age_min=1.0, age_max=1.0)
    samples[-1].age_max = levels[train_sample.group] + 6.0  # `write_dataset` gives its frame that level.
    write_dataset(
        workspace.dataset_directory, samples, gray_levels={sample.key: levels[sample.group] for sample in samples}
    )
    write_files(root, {"methods/ridge.py": MEMORIZING_CODE})
    with workspace.params_path.open("a") as file:
        file.write(f"ridge: {{sources: {sources}}}\n")
    assert set(train_and_evaluate(root)) == {"held", "large", "small", "talks"}
    assert set(pd.read_parquet(root / "data/predictions/ridge.parquet")["estimate"]) == {1}
    assert main(["evaluate", "--predictions", "data/predictions/ridge.parquet", "--name", "again"]) == 0


def test_cross_dataset_study_leaves_out_each_training_source(root, capsys):
    scores = train_and_evaluate(root)
    assert main(["study", "ridge", "--cross-dataset"]) == 0
    results = json.loads((root / "studies/ridge-cross-dataset.json").read_text())
    assert list(results) == ["all", "without_extra", "without_large", "without_small"]
    assert results["without_large"]["large"]["test_fingerprint"] == scores["large"]["test_fingerprint"]
    assert results["without_large"]["large"]["mae"] != scores["large"]["mae"]
    assert re.search(r"^without_small .* \(n=48\)$", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize(
    ("file_name", "original", "faulty", "message"),
    [
        ("methods/ridge.py", "np.eye(", "np.eyes(", "ridge.py, line 23: AttributeError"),
        ("methods/ridge.py", "def predict(", "def infer(", "implements `fit` and `predict`, but defines 0"),
        ("methods/ridge.py", '{"coefficients": np', 'None and {"coefficients": np', "must return a dict of arrays"),
        ("methods/ridge.py", ' @ weights["coefficients"]', "", "finite ages from `predict`"),
        ("params.yaml", "[ridge]", "[ridge]\nridge: {penality: 2}", "unknown key 'penality'; did you mean 'penalty'"),
        ("params.yaml", "[ridge]", "[ridge]\nridge: {sources: lage}", "unknown source 'lage'; did you mean 'large'"),
        ("params.yaml", "[ridge]", "[ridge]\nridge: {sources: [held]}", "sources.held.split is test"),
        ("params.yaml", "[ridge]", "[rige]", "unknown method 'rige'; did you mean 'ridge'"),
        ("params.yaml", "[ridge]", "[]\nridge: {penalty: 2}", "Add ridge to `methods`"),
    ],
)
def test_faulty_method_or_setting_names_cause(root, capsys, file_name, original, faulty, message):
    (root / file_name).write_text((root / file_name).read_text().replace(original, faulty))
    assert main(["train", "ridge"]) or main(["evaluate", "ridge"])
    assert message in capsys.readouterr().err


def test_method_loads_from_entry_point_and_its_edit_changes_lock(root):
    group_line, entry_point_line = CODE_BY_LANGUAGE["toml"].replace('"', "").splitlines()
    (root / "methods/ridge.py").unlink()
    (root / "params.yaml").write_text("methods: [ridge]\n")
    package_files = {
        "kit-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: kit\nVersion: 1\n",
        "kit-1.dist-info/entry_points.txt": f"{group_line.replace('project.entry-points.', '')}\n{entry_point_line}\n",
    }
    hashes = set()
    for code in (METHOD_CODE, f"{METHOD_CODE}EDITED = True\n"):
        site_directory = write_files(root / "site", package_files | {"my_models.py": code})
        run_command(root, "ageline", "scan", PYTHONPATH=str(site_directory))
        hashes.add(json.loads((root / "sources.lock.json").read_text())["methods"]["ridge"])
    assert len(hashes) == 2
    assert "stages.train-ridge" in run_command(root, "ageline", "upgrade", PYTHONPATH=str(site_directory))
