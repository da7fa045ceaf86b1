"""Tests DCP on uniform gray crops. A female crop is 30 gray levels brighter than a male crop of the same age."""

import json
import logging
import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch import tensor

from ageline.datasets.publishing.publish import create_manifest_table
from ageline.schemas.methods.dcp import DcpSettings
from ageline.schemas.params import parse_params
from ageline.training.dcp.data import SourcePairSampler, create_transfer_split, match_population_filter
from ageline.training.dcp.losses import (
    AGE_THRESHOLD_COUNT,
    compute_alignment_loss,
    compute_feature_distances,
    compute_ranking_loss,
    decode_ordinal_age,
)
from ageline.training.dcp.train import DcpTrainer
from ageline.training.loop import CheckpointStore
from ageline.training.network import FeatureInputs
from ageline.training.splits import iter_evaluation_splits
from ageline.training.stages import run_stage
from support.files import read_directory_files
from support.samples import create_sample_record, write_dataset

FAST_SETTINGS = {
    "epochs": 4,
    "hidden": 16,
    "layers": [[0.1, 1]],
    "learning_rate": 0.02,
    "tuning_rate": 0.02,
    "weight_decay": 0,
    "target_share": 0.3,
    "repeats": 2,
    "trials": [1],
    "dropout": 0.1,
}
PARAMS = parse_params({"dcp": FAST_SETTINGS, "studies": {"paper_epochs": 1, "target_shares": [0.1, 0.6]}})
TRANSFER = DcpSettings().transfers["male_to_female"]


def create_samples(sample_count=400):
    splits = ("train", "val", "train", "test", "train", "train", "test")
    return [
        create_sample_record(index, gender=("male", "female")[index // 100 % 2], split=splits[index % 7])
        for index in range(sample_count)
    ]


def write_samples(workspace, samples):
    gray_levels = {sample.key: sample.age + 30 for sample in samples if sample.gender == "female"}
    write_dataset(workspace.dataset_directory, samples, gray_levels=gray_levels)


def compute_threshold_costs(age_min, age_max, cost_power):
    """Return the ranking loss's gradient at each age threshold, divided by its smallest nonzero magnitude."""
    logits = torch.zeros(1, AGE_THRESHOLD_COUNT, requires_grad=True)
    compute_ranking_loss(logits, tensor([[age_min, age_max]]), cost_power).backward()
    return (logits.grad[0] / logits.grad[0].abs()[logits.grad[0] != 0].min()).tolist()


def test_threshold_cost_is_age_distance_and_zero_within_range():
    assert compute_threshold_costs(30.0, 30.0, 1)[27:33] == pytest.approx([-3, -2, -1, 1, 2, 3])
    assert compute_threshold_costs(30.0, 33.0, 1)[28:35] == pytest.approx([-2, -1, 0, 0, 0, 1, 2])
    assert compute_threshold_costs(30.0, 31.0, 0)[28:33] == pytest.approx([-1, -1, 0, 1, 1])


def test_estimate_counts_non_monotonic_thresholds():
    assert decode_ordinal_age(tensor([[[3.0, -1, 2, 1, -2]]])).tolist() == [3]


@pytest.mark.parametrize(
    ("distance", "gap_years", "tau", "expected"),
    [(0.3, 1, 50, 0.3), (0.3, -5, 50, 0.7 * (1 - math.exp(-0.5))), (0.3, 5, 0, 0.7), (1.2, 40, 50, 0)],
)
def test_pair_loss_attracts_equal_ages_and_repels_up_to_margin(distance, gap_years, tau, expected):
    loss = compute_alignment_loss(tensor([distance]), tensor([float(gap_years)]), 1, tau)
    assert float(loss) == pytest.approx(expected)


def test_half_of_pairs_have_equal_ages_and_all_use_source():
    torch.manual_seed(0)
    ages = np.arange(600) % 60.0
    source_mask = np.arange(600) < 300
    source_rows = SourcePairSampler(ages, source_mask).sample_source_rows(np.arange(300, 600))
    same_age_rows, other_age_rows = np.split(source_rows, 2)
    assert source_mask[same_age_rows].all() and source_mask[other_age_rows].all()
    assert np.abs(ages[same_age_rows] - ages[300:]).max() == 1
    assert np.abs(ages[other_age_rows] - ages[300:]).mean() > 15


@pytest.mark.parametrize("seed", range(5))
def test_label_budget_includes_validation_and_groups_are_disjoint(seed):
    records = create_manifest_table(create_samples()).to_pandas()
    person_indices = np.random.default_rng(seed).integers(80, size=400)
    records["group"] = person_indices.astype(str) + records["split"]
    records["fold"] = person_indices % 5
    target_mask = match_population_filter(records, TRANSFER.target)
    for test_mask, _ in (
        *iter_evaluation_splits(records, target_mask, 0),
        *iter_evaluation_splits(records, target_mask, 999),
    ):
        split = create_transfer_split(records, TRANSFER, 0.3, seed, test_mask)
        masks = (*split.source, *split.target, split.unlabeled, test_mask)
        group_sets = [set(records["group"][mask]) for mask in masks]
        assert all(group_sets) and sum(map(len, group_sets)) == len(set.union(*group_sets))
        available_count = ((records["gender"] == "female") & (records["split"] != "test") & ~test_mask).sum()
        assert 0.2 * available_count < (split.target.train | split.target.val).sum() <= 0.3 * available_count
        assert set(records["gender"][split.source.train]) == {"male"}


def test_dcp_reduces_population_gap_and_reports_missing_data(workspace, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ageline"), "propagate", True)
    caplog.set_level(logging.INFO, "ageline")
    samples = create_samples()
    write_samples(workspace, samples)
    run_stage(workspace, PARAMS, "dcp", "train")
    run_stage(workspace, PARAMS, "dcp", "evaluate")
    ((transfer_name, scores),) = json.loads(workspace.get_scores_path("dcp").read_text()).items()
    assert transfer_name == "male_to_female"
    assert scores["n"] == sum(sample.gender == "female" and sample.split == "test" for sample in samples)
    maes_with_target_labels = [scores[f"mae{suffix}"] for suffix in ("", "_target_only", "_finetune", "_pooled")]
    assert max(maes_with_target_labels) < scores["mae_source_only"]
    assert scores["gain"] == pytest.approx(100 * (1 - scores["mae"] / scores["mae_finetune"]), abs=0.1)
    assert "white_to_black is not trained. It needs face photos with population white" in caplog.text


def test_alignment_reduces_distance_of_unseen_equal_age_faces():
    records = create_manifest_table(create_samples()).to_pandas()
    rng = np.random.default_rng(0)
    ages = records["age"].to_numpy()
    is_female = (records["gender"] == "female").to_numpy()
    features = np.stack([ages / 30, 3.0 * is_female], axis=1) @ rng.normal(size=(2, 12)) + rng.normal(0, 0.1, (400, 12))
    inputs = FeatureInputs(features[:, None].repeat(2, axis=1).astype(np.float16), "cpu")
    split = create_transfer_split(records, TRANSFER, 0.3, 0)
    settings = DcpSettings(**FAST_SETTINGS | {"epochs": 10, "alignment_weight": 30})
    trainer = DcpTrainer(records, inputs, settings, CheckpointStore())
    unlabeled_rows = np.flatnonzero(split.unlabeled)

    def compute_mean_distance(result, gap_years):
        """Return the mean distance from an unlabeled face to the male face whose age differs by `gap_years`."""
        hidden_features = inputs.run_network(result.network, np.arange(400), return_hidden=True)[:, 0]
        male_rows = (unlabeled_rows + gap_years) % 100
        return float(compute_feature_distances(hidden_features[unlabeled_rows], hidden_features[male_rows]).mean())

    aligned_result = trainer.fit_two_stages(split)
    fine_tuned_result = trainer.fit_finetune(split)
    same_age_distance = compute_mean_distance(aligned_result, 0)
    assert same_age_distance < compute_mean_distance(fine_tuned_result, 0) / 2
    assert same_age_distance < compute_mean_distance(aligned_result, 50) / 4


def test_only_budgeted_target_labels_affect_model(workspace):
    samples = create_samples()
    model_files = []
    split = create_transfer_split(create_manifest_table(samples).to_pandas(), TRANSFER, 0.3, 0)
    for _ in range(2):
        write_samples(workspace, samples)
        run_stage(workspace, PARAMS, "dcp", "train")
        model_files.append(read_directory_files(workspace.get_model_directory("dcp")))
        for sample, is_labeled in zip(samples, np.any([*split.source, *split.target], axis=0), strict=True):
            if not is_labeled:
                sample.age_min = 5.0
                sample.age_max = 5.0
    assert model_files[0] == model_files[1]


@pytest.mark.slow
def test_study_has_ablations_curve_and_paper_network(workspace):
    write_samples(workspace, create_samples(200))
    run_stage(workspace, PARAMS, "dcp", "study")
    scores = json.loads(workspace.get_study_path("dcp").read_text())["male_to_female"]
    assert len({scores[name] for name in ("mae", "mae_unit_costs", "mae_unit_weights", "mae_finetune")}) == 4
    assert scores["spearman_dcp"] > 0.2
    assert scores["paper"]["n"] == scores["n"]
    assert pd.read_json(workspace.get_study_path("dcp-shares")).groupby("curve").size().tolist() == [2] * 5


def test_empty_target_population_gives_no_score(workspace):
    write_samples(workspace, create_samples(100))
    for stage in ("train", "evaluate", "study"):
        run_stage(workspace, PARAMS, "dcp", stage)
    assert workspace.get_scores_path("dcp").read_text() == workspace.get_study_path("dcp").read_text() == "{}\n"
