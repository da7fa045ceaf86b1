"""Tests the DSN stages on precomputed features."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest

from ageline.datasets.summaries.reader import SummaryReader
from ageline.schemas.errors import AgelineError
from ageline.schemas.methods.dsn import DsnVariantSettings
from ageline.schemas.params import parse_params
from ageline.training import loop
from ageline.training.dsn import losses
from ageline.training.dsn.data import SummaryDataset, list_summary_folds
from ageline.training.dsn.policy import predict_frame_scores
from ageline.training.dsn.predict import Summarizer
from ageline.training.dsn.train import DsnTrainer
from ageline.training.loop import CheckpointStore
from ageline.training.stages import run_stage
from support.annotated import create_eccv16_video, encode_eccv16_h5, publish_selection, select_annotated_videos
from support.files import collect_test_source, read_directory_files, write_files

FAST_SETTINGS = {"epochs": 3, "hidden": 8, "members": 1}


def create_params(epochs=3, min_groups=200, **overrides):
    variant = FAST_SETTINGS | {"epochs": epochs}
    settings = {"paper": variant, "unsupervised": variant, "supervised": variant | {"learning_rate": 0.05}} | overrides
    return parse_params({"dsn": settings, "scoring": {"min_groups": min_groups}})


def write_video_dataset(workspace, **videos_by_source):
    listings = []
    for source, videos in videos_by_source.items():
        h5_data = encode_eccv16_h5({f"video_{index}": video for index, video in enumerate(videos)})
        source_directory = write_files(workspace.root / source, {"a.h5": h5_data})
        listings.append(collect_test_source(workspace, "eccv16", source_directory, source, f_score_by="mean"))
    publish_selection(workspace, select_annotated_videos(workspace, *listings))


def train_and_evaluate(workspace, params):
    run_stage(workspace, params, "dsn", "train")
    run_stage(workspace, params, "dsn", "evaluate")
    return json.loads(workspace.get_scores_path("dsn").read_text())


def create_trainer_and_fold(workspace, checkpoint_directory=None):
    """Return a trainer for the workspace's dataset, and the first fold of the source `a`."""
    settings = create_params().dsn
    videos = SummaryDataset(SummaryReader(workspace.dataset_directory), settings, workspace.cache_directory, "cpu")
    trainer = DsnTrainer(videos, settings, CheckpointStore(checkpoint_directory))
    return trainer, list_summary_folds(videos.records, "a", "canonical", 200)[0]


def test_each_video_is_scored_once_with_baselines_deterministically(workspace):
    write_video_dataset(workspace, a=map(create_eccv16_video, range(12)))
    scores = train_and_evaluate(workspace, create_params())["a"]
    assert scores["n"] == 12
    assert scores["human"]["f_score"] == 100
    assert scores["supervised"]["f_score_low"] > 2 * scores["random"]["f_score"]
    assert scores["supervised"]["over_random"] == pytest.approx(
        scores["supervised"]["f_score"] - scores["random"]["f_score"], abs=0.01
    )
    assert abs(scores["random"]["kendall"]) < 0.02 < 0.4 < scores["supervised"]["kendall"]
    assert scores.keys() >= {"paper", "unsupervised", "untrained", "constant", "middle"}
    video_table = pd.read_csv(workspace.get_detail_directory("dsn") / "videos.csv")
    assert video_table.groupby("set")["key"].nunique().tolist() == [12] * 4
    model_files = read_directory_files(workspace.root / "models")
    metric_files = read_directory_files(workspace.root / "metrics")
    train_and_evaluate(workspace, create_params())
    assert read_directory_files(workspace.root / "models") == model_files
    assert read_directory_files(workspace.root / "metrics") == metric_files
    with pytest.raises(AgelineError, match="trained only on precomputed features"):
        Summarizer(workspace.get_model_directory("dsn"), None, "supervised", "cpu")


def test_shuffled_labels_score_at_chance(workspace):
    videos = [
        create_eccv16_video(seed) | {"user_summary": create_eccv16_video(seed + 99)["user_summary"]}
        for seed in range(12)
    ]
    write_video_dataset(workspace, a=videos)
    assert abs(train_and_evaluate(workspace, create_params())["a"]["supervised"]["kendall"]) < 0.15


def test_large_source_test_split_is_scored_by_saved_policies(workspace):
    write_video_dataset(workspace, a=map(create_eccv16_video, range(30)))
    records = SummaryReader(workspace.dataset_directory).records.to_pandas()
    scores = train_and_evaluate(workspace, create_params(min_groups=5))["a"]
    assert scores["n"] == (records["split"] == "test").sum() > 0
    assert scores["supervised"]["kendall"] > 0.4


@pytest.mark.parametrize("video_count", [0, 2])
def test_too_few_videos_give_no_score(workspace, video_count):
    videos_by_source = {"a": map(create_eccv16_video, range(video_count))} if video_count else {}
    write_video_dataset(workspace, **videos_by_source)
    assert train_and_evaluate(workspace, create_params()) == {}


@pytest.mark.parametrize("setting", ["canonical", "augmented", "transfer"])
@pytest.mark.parametrize("seed", range(5))
def test_train_val_and_test_groups_are_disjoint(setting, seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(60, size=90)
    sources = rng.choice(["a", "b", "c"], 90)
    columns = {"source": sources, "group": groups, "fold": groups % 5, "split": np.where(groups % 7, "train", "test")}
    records = pd.DataFrame(columns | {"space": np.where(sources == "c", "1024", "frames"), "split_basis": "hash"})
    folds = list_summary_folds(records, "a", setting, 200)
    assert sum(fold.test_mask.astype(int) for fold in folds).tolist() == (sources == "a").tolist()
    for fold in folds:
        for train_mask, val_mask in fold.train_val_splits:
            group_sets = [set(groups[mask]) for mask in (train_mask, val_mask, fold.test_mask)]
            assert not any(first & second for first, second in itertools.combinations(group_sets, 2))
            assert set(sources[train_mask]) == {"canonical": {"a"}, "augmented": {"a", "b"}, "transfer": {"b"}}[setting]


@pytest.mark.parametrize("variant_name", ["paper", "unsupervised"])
def test_unsupervised_variants_ignore_training_labels(workspace, variant_name):
    write_video_dataset(workspace, a=map(create_eccv16_video, range(12)))
    trainer, fold = create_trainer_and_fold(workspace)
    split = fold.train_val_splits[0]
    variant = getattr(trainer.settings, variant_name)
    expected_losses = trainer.fit(variant, 0, split).losses
    for row in np.flatnonzero(split.train):
        trainer.videos.examples[row] = trainer.videos.examples[row]._replace(evaluator=None)
    assert trainer.fit(variant, 0, split).losses == expected_losses


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_reinforce_increases_reward(workspace, cell):
    """With `diversity=0` the only reward is representativeness, which is highest if every frame is selected."""
    write_video_dataset(workspace, a=map(create_eccv16_video, range(12)))
    trainer, fold = create_trainer_and_fold(workspace)
    split = fold.train_val_splits[0]
    variant = DsnVariantSettings(
        cell=cell, hidden=8, diversity=0, learning_rate=0.05, epochs=8, episodes=20, patience=None
    )
    result = trainer.fit(variant, 0, split)
    assert result.best_epoch > 0
    frames = trainer.videos.select_examples(fold.test_mask)[0].frames
    assert predict_frame_scores([result.network.policy], frames).mean() > 0.55
    assert (result.network.baselines > 0).tolist() == split.train.tolist()


def test_supervised_paper_variant_raises_keyframe_scores_and_stops_early(workspace):
    write_video_dataset(workspace, a=map(create_eccv16_video, range(12)))
    trainer, fold = create_trainer_and_fold(workspace)
    variant = DsnVariantSettings(hidden=8, keyframes=1, learning_rate=0.01, epochs=60, chosen_by="spearman", patience=2)
    result = trainer.fit(variant, 0, fold.train_val_splits[0])
    frames, evaluator = trainer.videos.select_examples(fold.test_mask)[0]
    assert predict_frame_scores([result.network.policy], frames)[evaluator.keyframes].min() > 0.9
    assert len(result.losses) == result.best_epoch + 2


def test_interrupted_fit_resumes_baselines_and_random_state(workspace, monkeypatch):
    monkeypatch.setattr(loop, "MIN_CHECKPOINT_INTERVAL_S", 0)
    monkeypatch.setattr(loop, "MAX_CHECKPOINT_TIME_FRACTION", 1e12)
    write_video_dataset(workspace, a=map(create_eccv16_video, range(12)))
    trainer, fold = create_trainer_and_fold(workspace)
    split = fold.train_val_splits[0]
    variant = trainer.settings.paper
    expected_losses = trainer.fit(variant, 0, split).losses
    resumable_trainer, _ = create_trainer_and_fold(workspace, workspace.cache_directory / "saved")
    step_counter = itertools.count()
    original_update_baseline = losses.update_reward_baseline

    def update_baseline_or_interrupt(*args):
        if next(step_counter) == 11:
            raise KeyboardInterrupt
        return original_update_baseline(*args)

    monkeypatch.setattr(losses, "update_reward_baseline", update_baseline_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        resumable_trainer.fit(variant, 0, split)
    assert resumable_trainer.fit(variant, 0, split).losses == expected_losses
    assert next(step_counter) == 3 * split.train.sum() + 1


def test_study_has_every_ablation_and_pools_only_equal_feature_widths(workspace):
    write_video_dataset(
        workspace,
        a=map(create_eccv16_video, range(6)),
        b=map(create_eccv16_video, range(6, 12)),
        c=(create_eccv16_video(seed, 5) for seed in range(6)),
    )
    run_stage(workspace, create_params(epochs=1), "dsn", "study")
    results = json.loads(workspace.get_study_path("dsn").read_text())
    assert results["c"].keys() >= {"paper_gru", "paper_supervised", "paper_diversity_alone", "random"}
    assert results["a"].keys() - results["c"].keys() == {
        f"{name}_{setting}" for name in ("paper", "unsupervised", "supervised") for setting in ("augmented", "transfer")
    }


def test_source_that_is_not_trained_on_is_scored_by_saved_policies(workspace):
    write_video_dataset(workspace, a=map(create_eccv16_video, range(12)), b=map(create_eccv16_video, range(20, 23)))
    params = create_params()
    params = params.copy_with(dsn=params.dsn.copy_with(sources=("a",)))
    scores = train_and_evaluate(workspace, params)
    assert list(json.loads((workspace.get_model_directory("dsn") / "model.json").read_text())["sources"]) == ["a"]
    assert scores["b"]["n"] == 3
    assert scores["b"]["supervised"]["kendall"] > 0.2
