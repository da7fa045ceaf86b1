import numpy as np
import pandas as pd
import pytest
import skimage.data
import torch

from ageline.datasets.faces.crop import crop_face
from ageline.datasets.shards.reader import AgeLabeledReader
from ageline.schemas.build_settings import CropSettings, FaceSettings
from ageline.schemas.methods.aging import EvaluationSettings
from ageline.schemas.record import Hint
from ageline.training.aging.data import select_records_with_ages
from ageline.training.aging.directions import (
    DirectionAccumulator,
    find_lowest_cost_indices,
    subtract_age_group_weights,
    sum_weighted_features,
)
from ageline.training.aging.evaluate import list_clip_folds
from ageline.training.aging.gallery import create_aging_gallery
from ageline.training.aging.policy import REWARD_EPSILON, CandidatePools, EpisodeBatch, NeighborPolicy
from ageline.training.aging.reinforce import NeighborPolicyTrainer, compute_advantages
from ageline.training.aging.variants import NeighborVariants
from ageline.training.aging.window import ArrayImage
from ageline.training.loop import CheckpointStore
from support.samples import create_sample_record, write_dataset


def create_candidate_pools(gallery, clip):
    descriptors = gallery.describe_faces(clip.frames)
    costs = gallery.compute_costs(descriptors, clip.create_request(25), gallery.exclude_people([clip]))
    return CandidatePools.from_costs(costs, descriptors, gallery.neighbor_count)


def test_neighbors_match_age_and_gender_and_exclude_subject(synthetic_data):
    gallery = synthetic_data.gallery
    pools = create_candidate_pools(gallery, synthetic_data.clips[0])
    assert pools.gallery_indices.shape == (12, 2, 24)
    assert gallery.ages[pools.nearest_neighbors].mean(axis=(0, 2)) == pytest.approx((30, 55), abs=3)
    assert set(gallery.records["gender"].to_numpy()[pools.nearest_neighbors].ravel()) == {"female"}
    groups = gallery.records["group"].to_numpy()
    assert "g1000" not in groups[pools.gallery_indices]
    assert "g1000" in groups[create_candidate_pools(gallery, synthetic_data.clips[1]).gallery_indices]


def test_subject_in_another_group_is_excluded_by_embedding(synthetic_data, backend, tmp_path):
    photo = ArrayImage(skimage.data.astronaut())
    crop = crop_face(photo, backend.find_labeled_face(photo, Hint()), CropSettings(size_px=64))
    photo_reader = synthetic_data.photo_reader
    geometry = {name: photo_reader.records[name][0].as_py() for name in ("transform", "landmarks_xy")}
    samples = [create_sample_record(index, group=f"g{index // 2}", **geometry) for index in range(6)]
    jpegs = [crop.jpeg, *(file_slice.read() for file_slice in photo_reader.crops[:5])]
    files = {sample.key: {"jpg": jpeg} for sample, jpeg in zip(samples, jpegs, strict=True)}
    dataset_directory = write_dataset(tmp_path / "d", samples, files=files)
    gallery = create_aging_gallery(
        AgeLabeledReader(dataset_directory), synthetic_data.settings.synthesis, FaceSettings(), tmp_path, "cpu"
    )
    allowed_mask = gallery.exclude_identities(backend.compute_embeddings(crop.view[None, :, ::-1]))
    assert sorted(gallery.records.loc[~allowed_mask, "group"]) == ["g0", "g0"]


def test_policy_is_trained_without_evaluated_person(synthetic_data):
    clip_reader = synthetic_data.clip_reader
    folds = list_clip_folds(clip_reader, EvaluationSettings(), 200, 48)
    assert len(folds) == 4
    for (test_clip,), train_clips in folds:
        assert len({test_clip.record.group, *(clip.record.group for clip in train_clips)}) == len(train_clips) + 1 == 4
    assert list_clip_folds(clip_reader, EvaluationSettings(), 2, 48) == []
    assert list_clip_folds(clip_reader, EvaluationSettings(under=30), 200, 48) == []


def test_only_narrow_range_is_used_as_age():
    records = pd.DataFrame({"age": [7, *[np.nan] * 4], "age_min": [7, 20, 60, 20, 0], "age_max": [7, 24, 94, 60, 55]})
    assert select_records_with_ages(records)["age"].tolist() == [7, 22, 65]


@pytest.mark.parametrize("seed", range(3))
def test_swaps_keep_sets_valid_and_reward_equal_to_recomputed(synthetic_data, seed):
    rng = np.random.default_rng(seed)
    pools = create_candidate_pools(synthetic_data.gallery, synthetic_data.clips[seed])
    descriptors = synthetic_data.gallery.descriptors
    previous_neighbors = pools.nearest_neighbors[:-1]
    current_pools = pools.select_frames(slice(1, None))
    episodes = EpisodeBatch(descriptors, current_pools, pools.pooled_features[:-1], previous_neighbors)
    assert episodes.step_count == 2 * previous_neighbors.shape[-1]
    for step in range(episodes.step_count):
        action_mask = np.pad(episodes.get_state(step).mask, ((0, 0), (0, 1)), constant_values=True)
        episodes.apply_actions(step, (action_mask * rng.random(action_mask.shape)).argmax(axis=1))
        neighbors = episodes.neighbor_sets
        assert np.diff(np.sort(neighbors)).all()
        deltas = descriptors.sketches[neighbors].sum(axis=2) - descriptors.sketches[previous_neighbors].sum(axis=2)
        direction_change = np.linalg.norm(deltas[:, 1] - deltas[:, 0], axis=1) / episodes.step_count**0.5
        assert episodes.compute_reward(0) == pytest.approx(1 / (direction_change + REWARD_EPSILON), rel=1e-3)
    assert (episodes.neighbor_sets != current_pools.nearest_neighbors).any()


def test_masked_face_is_never_sampled(synthetic_data):
    gallery = synthetic_data.gallery
    pools = create_candidate_pools(gallery, synthetic_data.clips[0])
    state = EpisodeBatch(gallery.descriptors, pools, pools.pooled_features, pools.nearest_neighbors).get_state(0)
    probabilities = NeighborPolicy(gallery, (8,))(state).softmax(dim=1)
    assert probabilities.shape == (12, 24 + 1)
    assert (probabilities[:, :6] == 0).all() and (probabilities[:, 6:] > 0).all()


@pytest.mark.parametrize("discount", [0, 0.5, 1])
def test_advantage_is_return_minus_no_op_return(discount):
    rewards = np.random.default_rng(0).random((9, 2))
    expected = [
        sum(discount**delay * (reward - rewards[step]) for delay, reward in enumerate(rewards[step + 1 :]))
        for step in range(8)
    ]
    assert compute_advantages(rewards, discount) == pytest.approx(np.array(expected), abs=1e-5)


def test_policy_beats_independent_on_consistency_and_frozen_on_fit(synthetic_data):
    policy_settings = synthetic_data.settings.policy.model_copy(update={"fit_weight": 1})
    settings = synthetic_data.settings.model_copy(update={"policy": policy_settings})
    trainer = NeighborPolicyTrainer(synthetic_data.gallery, settings, CheckpointStore())
    variants = NeighborVariants(synthetic_data.gallery, synthetic_data.clips[0], 25)
    policy = trainer.fit(synthetic_data.clips[1:]).network
    policy_scores = variants.score_weights(variants.compute_policy_weights(policy))
    independent_scores = variants.score_weights(variants.compute_baseline_weights()["independent"])
    frozen_scores = variants.score_weights(variants.compute_baseline_weights()["frozen"])
    assert policy_scores["inconsistency"] < 0.7 * independent_scores["inconsistency"]
    assert frozen_scores["inconsistency"] == pytest.approx(0, abs=1e-3)
    assert independent_scores["misfit"] == 0 < policy_scores["misfit"] < frozen_scores["misfit"]
    assert trainer.fit(synthetic_data.clips[:1]) is None


def test_incremental_direction_and_sketch_match_recomputed(synthetic_data):
    gallery = synthetic_data.gallery
    accumulator = DirectionAccumulator(gallery)
    variants = NeighborVariants(gallery, synthetic_data.clips[1], 25)
    weights = subtract_age_group_weights(variants.compute_baseline_weights()["smoothed"])
    incremental_directions = torch.cat([accumulator.compute_directions(batch) for batch in np.split(weights, 3)])
    expected_directions = sum_weighted_features(gallery, weights)
    assert (incremental_directions - expected_directions).norm() < 0.02 * expected_directions.norm()
    layers = expected_directions.split(gallery.network.layer_sizes, 1)
    scaled_layers = [layer.numpy() / scale for layer, scale in zip(layers, gallery.layer_scales, strict=True)]
    sketch_norms = np.linalg.norm(weights @ gallery.descriptors.sketches, axis=1)
    assert sketch_norms == pytest.approx(np.linalg.norm(np.hstack(scaled_layers), axis=1), rel=0.06)


def test_lowest_cost_indices_match_argsort():
    costs = np.random.default_rng(0).random((3, 2, 50))
    assert (find_lowest_cost_indices(costs, 9) == costs.argsort()[..., :9]).all()
