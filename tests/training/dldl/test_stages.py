"""Tests the DLDL stages on shards in which each crop's gray level equals its age."""

import json
import random
from functools import partial

import numpy as np
import pandas as pd
import pytest

from ageline.datasets.publishing.publish import create_manifest_table
from ageline.datasets.shards.reader import ShardReader
from ageline.datasets.shards.views import Viewer
from ageline.schemas.build_settings import CropSettings
from ageline.schemas.errors import AgelineError
from ageline.schemas.methods.dldl import DldlSettings
from ageline.schemas.params import parse_params
from ageline.training.dldl.evaluate import iter_fold_estimates
from ageline.training.dldl.predict import Predictor
from ageline.training.dldl.train import DldlTrainer
from ageline.training.features import FeatureExtractor
from ageline.training.loop import CheckpointStore
from ageline.training.network import FeatureInputs
from ageline.training.splits import split_train_val
from ageline.training.stages import run_stage
from support.files import read_directory_files
from support.photos import load_astronaut_image
from support.samples import create_protocol_samples, create_sample_record, write_dataset

FAST_SETTINGS = {
    "epochs": 4,
    "hidden": 32,
    "layers": [[0.1, 1]],
    "learning_rate": 0.02,
    "weight_decay": 0.05,
    "members": 2,
}
PARAMS = parse_params({"dldl": FAST_SETTINGS, "scoring": {"min_groups": 50}})


def create_two_source_samples(seed=0):
    """Return 200 samples in `large`, each in its own group, and 60 in `small`, which share 20 of those groups."""
    rng = random.Random(seed)
    assignments = [
        {"group": f"g{index}", "split": rng.choice(["train", "train", "val", "test"]), "fold": rng.randrange(5)}
        for index in range(200)
    ]
    return [
        *(create_sample_record(index, source="large", **assignments[index]) for index in range(200)),
        *(create_sample_record(index, source="small", **assignments[index % 20]) for index in range(200, 260)),
    ]


def train_and_evaluate(workspace, samples, params=PARAMS):
    write_dataset(workspace.dataset_directory, samples)
    run_stage(workspace, params, "dldl", "train")
    run_stage(workspace, params, "dldl", "evaluate")
    return json.loads(workspace.get_scores_path("dldl").read_text())


def test_training_learns_and_is_reproducible_from_cache(workspace):
    samples = create_two_source_samples()
    metrics = train_and_evaluate(workspace, samples)
    assert metrics["large"]["n"] == sum(sample.source == "large" and sample.split == "test" for sample in samples)
    assert metrics["small"]["n"] == 60
    assert all(scores["mae"] < scores["baseline_mae"] / 2 for scores in metrics.values())
    model_files = read_directory_files(workspace.get_model_directory("dldl"))
    feature_cache_files = read_directory_files(workspace.cache_directory / "features")
    assert train_and_evaluate(workspace, create_two_source_samples()) == metrics
    assert read_directory_files(workspace.get_model_directory("dldl")) == model_files
    assert read_directory_files(workspace.cache_directory / "features") == feature_cache_files
    errors_csv = (workspace.get_detail_directory("dldl") / "errors.csv").read_text()
    assert len(errors_csv.splitlines()) == 1 + metrics["large"]["n"] + 60
    assert samples[-1].key not in errors_csv


def test_test_labels_do_not_affect_model(workspace):
    model_files = []
    for label_overrides in ({}, {"age": 5.0, "age_min": 5.0, "age_max": 5.0}):
        samples = create_two_source_samples()
        for sample in samples:
            vars(sample).update(label_overrides if sample.split == "test" else {})
        write_dataset(workspace.dataset_directory, samples)
        run_stage(workspace, PARAMS, "dldl", "train")
        model_files.append(read_directory_files(workspace.get_model_directory("dldl")))
    assert model_files[0] == model_files[1]


def test_fold_labels_do_not_affect_heads_that_score_it():
    records = create_manifest_table(create_two_source_samples()).to_pandas()
    features = np.random.default_rng(0).normal(size=(260, 2, 8)).astype(np.float16)
    estimate_tables = []
    for _ in range(2):
        trainer = DldlTrainer(
            records, FeatureInputs(features, "cpu"), DldlSettings(epochs=1, hidden=8), CheckpointStore()
        )
        fold_table = next(iter_fold_estimates(trainer, min_groups=50))
        estimate_tables.append(fold_table)
        records.loc[records["group"].isin(fold_table["group"]), ["age", "age_min", "age_max"]] = 110.0
    assert estimate_tables[0]["estimate"].tolist() == estimate_tables[1]["estimate"].tolist()


def test_injected_label_errors_are_listed_and_scored(workspace):
    samples = [
        create_sample_record(index, split=("train", "train", "train", "val", "test")[index // 100], fold=index % 7)
        for index in range(500)
    ]
    mislabeled_samples = [samples[10], samples[485]]
    for sample in mislabeled_samples:
        sample.age = 100 - sample.age
        sample.age_min = sample.age
        sample.age_max = sample.age
    gray_levels = {sample.key: 100 - sample.age for sample in mislabeled_samples}
    write_dataset(workspace.dataset_directory, samples, gray_levels=gray_levels)
    run_stage(workspace, PARAMS, "dldl", "train")
    run_stage(workspace, PARAMS, "dldl", "evaluate")
    assert set(pd.read_parquet(workspace.suspect_labels_path)["key"]) == {sample.key for sample in mislabeled_samples}
    assert json.loads(workspace.get_scores_path("dldl").read_text())["mine"]["n"] == 100


def test_errors_are_grouped_by_available_labels(workspace):
    samples = create_two_source_samples()
    for index, sample in enumerate(samples[:200]):
        sample.gender = ("female", "male")[index % 2]
    metrics = train_and_evaluate(workspace, samples)
    tables_by_label = {
        label: pd.read_json(workspace.get_detail_directory("dldl") / f"by_{label}.json")
        for label in ("age", "gender", "population")
    }
    assert tables_by_label["population"].empty
    assert set(tables_by_label["gender"]["set"]) == {"large"}
    for table in (tables_by_label["gender"], tables_by_label["age"].query("set == 'large'")):
        assert np.average(table["mae"], weights=table["n"]) == pytest.approx(metrics["large"]["mae"], abs=0.002)


@pytest.mark.parametrize("network_name", [pytest.param("face", marks=pytest.mark.slow), "resnet18.a1_in1k"])
def test_fine_tuned_model_learns_and_predicts(workspace, network_name):
    overrides = {
        "network": network_name,
        "input_px": 32,
        "tuned_share": 1,
        "members": 1,
        "augmentation": 0,
        "epochs": 3,
    }
    params = parse_params({"dldl": FAST_SETTINGS | overrides, "scoring": {"min_groups": 0}})
    scores = train_and_evaluate(workspace, create_two_source_samples()[:120], params)["large"]
    assert scores["mae"] < scores["baseline_mae"] / 2
    load_astronaut_image().save(workspace.root / "a.png")
    (face,) = Predictor(workspace.root).predict(workspace.root / "a.png")
    assert face.age_low <= face.age <= face.age_high


def test_changed_settings_override_preset():
    settings = parse_params({"dldl": {"preset": "Paper", "epochs": 3}}).dldl.apply_preset()
    assert (settings.network, settings.batch_size, settings.epochs) == ("inception_v4.tf_in1k", 2, 3)


def test_study_runs_both_protocols_and_ablates_on_validation(workspace):
    params = parse_params(
        {"dldl": FAST_SETTINGS | {"members": 1}, "scoring": {"min_groups": 50}, "studies": {"paper_epochs": 0}}
    )
    write_dataset(workspace.dataset_directory, create_two_source_samples())
    run_stage(workspace, params, "dldl", "study")
    results = json.loads(workspace.get_study_path("dldl").read_text())
    curve_points = pd.read_json(workspace.get_study_path("dldl-targets"))
    assert (results.keys(), results["small"]["n"]) == ({"small", "all"}, 60)
    assert 0 < results["small"]["mae_lopo"] < 10
    assert 0 < results["small"]["mae_random_split"] < 10
    assert curve_points.groupby("curve").size().tolist() == [10] * 3
    assert curve_points.query("sigma_years == 0")["val_mae"].nunique() == 1 < curve_points["val_mae"].nunique()
    assert results["all"]["best_target"]["val_mae"] == pytest.approx(curve_points["val_mae"].min())


def test_small_validation_split_is_extended_by_whole_groups():
    samples = [create_sample_record(index, split="val" if index == 1 else "train") for index in range(50)]
    train_mask, val_mask = split_train_val(create_manifest_table(samples).to_pandas())
    assert (train_mask.sum(), val_mask.sum(), (train_mask & val_mask).sum()) == (39, 11, 0)


@pytest.mark.parametrize("samples", [[], [create_sample_record(1)]], ids=["none", "one"])
def test_empty_dataset_gives_no_score(workspace, samples):
    assert train_and_evaluate(workspace, samples) == {}
    with pytest.raises(AgelineError, match="needs face photos"):
        Predictor(workspace.root)


@pytest.mark.parametrize(
    ("metadata_overrides", "message"),
    [
        ({"crop": {"margin": 0.4}}, "trained on crops with"),
        ({"network_id": "x"}, "another face network"),
        ({"format_version": 99}, "newer"),
    ],
)
def test_incompatible_model_is_refused(workspace, metadata_overrides, message):
    write_dataset(workspace.dataset_directory, [create_sample_record(index) for index in range(10)])
    run_stage(workspace, PARAMS, "dldl", "train")
    metadata_path = workspace.get_model_directory("dldl") / "model.json"
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | metadata_overrides))
    with pytest.raises(AgelineError, match=message):
        run_stage(workspace, PARAMS, "dldl", "evaluate")


@pytest.mark.parametrize("max_in_memory_bytes", [2**30, 0], ids=["in memory", "on disk"])
def test_damaged_cached_features_are_recomputed(workspace, backend, monkeypatch, max_in_memory_bytes):
    monkeypatch.setattr("ageline.training.features.MAX_IN_MEMORY_FEATURE_BYTES", max_in_memory_bytes)
    samples = [create_sample_record(index) for index in (1, 2, 101)]
    crops = ShardReader(write_dataset(workspace.dataset_directory, samples)).crops
    extractor = FeatureExtractor(
        partial(backend.extract_features, layers=((0.5, 2),)),
        "x",
        Viewer.from_standard_window(CropSettings(size_px=64)),
        "cpu",
    )
    expected = extractor.extract_from_jpegs([crop.read() for crop in crops])
    assert np.array_equal(extractor.extract_from_crops(crops, workspace.cache_directory), expected)
    (cache_path,) = workspace.cache_directory.glob("features/*/*.npz")
    cache_path.write_bytes(cache_path.read_bytes()[:500])
    assert np.array_equal(extractor.extract_from_crops(crops, workspace.cache_directory), expected)


def create_clip_record(index, group, **overrides):
    age = float(index % 60 + 20)
    metadata = {"modality": "clips", "birth_year": 1950, "start_s": 0.0, "fps": 25.0, "frames": 4}
    labels = {"age": age, "age_min": age - 1, "age_max": age, "age_basis": "declared_year"}
    return create_sample_record(index, source="talks", group=group, **metadata | labels | overrides)


def test_dated_clips_are_scored_by_heads_without_their_person(workspace, monkeypatch):
    photos = create_two_source_samples()
    train_group = next(photo.group for photo in photos if photo.split == "train")
    clips = [
        create_clip_record(1000, "c0"),
        create_clip_record(1001, "c1"),
        create_clip_record(1002, train_group),
        create_clip_record(1003, "c3", age=None, age_min=0.0, age_max=9.0, age_basis="upload_date"),
    ]
    photo_metrics = train_and_evaluate(workspace, photos)
    fitted_splits = []
    original_fit = DldlTrainer.fit

    def record_split_and_fit(self, split, member_index):
        fitted_splits.append(split)
        return original_fit(self, split, member_index)

    monkeypatch.setattr(DldlTrainer, "fit", record_split_and_fit)
    write_dataset(workspace.dataset_directory, [*photos, *clips])
    run_stage(workspace, PARAMS, "dldl", "evaluate")
    metrics = json.loads(workspace.get_scores_path("dldl").read_text())
    clip_metrics = metrics.pop("talks")
    assert metrics == photo_metrics
    assert clip_metrics["n"] == 3
    assert clip_metrics["spread_years"] > 1
    split, _ = fitted_splits
    groups = ShardReader(workspace.dataset_directory).records["group"].to_numpy()
    assert train_group not in groups[split.train | split.val]


def test_fixed_and_excluded_sources_are_scored_but_do_not_affect_model(workspace):
    params = PARAMS.copy_with(dldl=PARAMS.dldl.copy_with(sources=("large", "extra")))
    samples = create_protocol_samples()
    metrics = train_and_evaluate(workspace, samples, params)
    assert {source: scores["n"] for source, scores in metrics.items()} == {"held": 10, "large": 30, "small": 48}
    assert "coverage" in metrics["held"]
    model_files = read_directory_files(workspace.get_model_directory("dldl"))
    write_dataset(workspace.dataset_directory, [sample for sample in samples if sample.source in params.dldl.sources])
    run_stage(workspace, params, "dldl", "train")
    assert read_directory_files(workspace.get_model_directory("dldl")) == model_files
