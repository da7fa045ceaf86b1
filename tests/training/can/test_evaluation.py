"""Tests the CAN stages on crops that sum a per-person pattern, a shared pattern scaled by age, and noise."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pytest

from ageline.datasets.faces.crop import encode_crop
from ageline.datasets.shards.reader import AgeLabeledReader
from ageline.schemas.build_settings import CropSettings
from ageline.schemas.params import parse_params
from ageline.schemas.record import RetrievalRole, VerificationPairRole
from ageline.training.can.data import IdentityDataset, IdentityShardReader
from ageline.training.can.train import CanTrainer
from ageline.training.stages import run_stage
from support.files import read_directory_files
from support.samples import create_sample_record, write_dataset

FAST_SETTINGS = {"identity": 48, "age": 16, "noise": 4, "bridge": 8, "epochs": 2, "pca": 30}


def create_params(min_groups=200):
    values = {"can": {"pixels": FAST_SETTINGS, "deep": FAST_SETTINGS}, "scoring": {"min_groups": min_groups}}
    return parse_params(values | {"studies": {"paper_epochs": 1}})


def create_pattern(seed):
    return cv2.resize(np.random.default_rng(seed).normal(size=(12, 12, 3)), (64, 64), interpolation=cv2.INTER_CUBIC)


def create_crop_files(identity_seed, age, sample_index):
    noise = create_pattern(1000 + sample_index)
    pixels = 128 + 30 * create_pattern(identity_seed) + 0.6 * age * create_pattern(999) + 4 * noise
    return {"jpg": encode_crop(pixels.clip(0, 255).astype(np.uint8), CropSettings())}


def iter_person_samples(
    person_count=15,
    create_role=lambda person, photo_index: None,
    get_identity_seed=lambda person, photo_index: person,
):
    """Yield the record and files of four photos per person, at intervals of 12 years."""
    for person, photo_index in np.ndindex(person_count, 4):
        age = 5.0 + person % 3 + 12 * photo_index
        sample_index = 4 * person + photo_index
        split = ("test", "val", "train", "train")[person % 4]
        labels = {"age": age, "age_min": age, "age_max": age, "person": f"p{person}", "group": f"g{person}"}
        role = create_role(person, photo_index)
        role_files = {"role.json": role.model_dump_json().encode()} if role else {}
        yield (
            create_sample_record(sample_index, **labels, fold=person % 5, split=split),
            create_crop_files(get_identity_seed(person, photo_index), age, sample_index) | role_files,
        )


def iter_pair_samples(missing_photos=()):
    """Yield the record and files of each photo in three folds of four genuine and four impostor pairs.

    Skip each `(pair_id, photo_index)` in `missing_photos`.
    """
    for fold, pair_index, photo_index in np.ndindex(3, 8, 2):
        pair_id = 400 * fold + 50 * pair_index
        is_genuine = pair_index < 4
        role = VerificationPairRole(pair=pair_id, same=is_genuine, fold=fold, listed=[(4, 4)] * 3 + [(0, 0)] * 7)
        sample_index = 10_000 + 2 * pair_id + photo_index
        labels = {"age": None, "age_min": 0.0, "age_max": 120.0, "age_basis": "unknown", "source": "vs"}
        if (pair_id, photo_index) not in missing_photos:
            identity_seed = 5000 + pair_id + photo_index * (not is_genuine)
            files = create_crop_files(identity_seed, 20, sample_index) | {"role.json": role.model_dump_json().encode()}
            yield create_sample_record(sample_index, **labels), files


def write_samples(workspace, *sample_iterables):
    samples = [sample for iterable in sample_iterables for sample in iterable]
    write_dataset(
        workspace.dataset_directory,
        [record for record, _ in samples],
        files={record.key: files for record, files in samples},
    )


def train_and_evaluate(workspace, params):
    run_stage(workspace, params, "can", "train")
    run_stage(workspace, params, "can", "evaluate")
    return json.loads(workspace.get_scores_path("can").read_text())


@pytest.fixture
def training_records(monkeypatch):
    """A list with one table for each call of `CanTrainer.train_variant`: its training and validation records."""
    tables = []
    original_train_variant = CanTrainer.train_variant

    def record_and_train_variant(self, input_name, variant, splits):
        used_mask = np.logical_or.reduce([mask for split in splits for mask in split])
        tables.append(self.photos.records[used_mask])
        return original_train_variant(self, input_name, variant, splits)

    monkeypatch.setattr(CanTrainer, "train_variant", record_and_train_variant)
    return tables


def test_each_photo_is_probed_once_by_model_without_its_person(workspace, training_records):
    write_samples(workspace, iter_person_samples())
    scores = train_and_evaluate(workspace, create_params())["mine"]
    assert "test" not in set(training_records[0]["split"])
    held_out_folds = [set(range(5)) - set(records["fold"]) for records in training_records[2::2]]
    assert held_out_folds == [{fold} for fold in range(5)]
    assert (scores["n"], scores["n_gap10"], scores["n_gap20"]) == (60, 60, 60)
    for name in ("pixels", "deep", "deep_cosine", "embedding", "whitened", "pca_lda"):
        assert scores[name].keys() >= {"rank1", "rank1_gap10", "rank1_gap20", "map", "f_score", "accuracy", "auc"}
    assert scores["pixels"]["rank1_gap20_low"] > 60
    assert scores["pixels"]["f_score"] > 80
    assert scores["pixels"]["age_mae_age_code"] < scores["pixels"]["age_mae_guess"]
    probes = pd.read_csv(workspace.get_detail_directory("can") / "probes.csv")
    assert probes.groupby("set")["key"].nunique().tolist() == [60] * 3
    model_files = read_directory_files(workspace.root / "models")
    metric_files = read_directory_files(workspace.root / "metrics")
    train_and_evaluate(workspace, create_params())
    assert read_directory_files(workspace.root / "models") == model_files
    assert read_directory_files(workspace.root / "metrics") == metric_files


def test_shuffled_identities_score_at_chance(workspace):
    samples = iter_person_samples(get_identity_seed=lambda person, photo_index: 4 * person + photo_index)
    write_samples(workspace, samples)
    scores = train_and_evaluate(workspace, create_params())["mine"]
    assert max(scores[name]["rank1"] for name in ("pixels", "deep")) < 20


def test_large_source_is_scored_by_saved_model_and_by_year(workspace, training_records):
    def create_role(person, photo_index):
        return RetrievalRole(year=(2005, 2008, 2011, 2013)[photo_index], rank=person % 10)

    write_samples(workspace, iter_person_samples(24, create_role))
    scores = train_and_evaluate(workspace, create_params(min_groups=5))["mine"]
    assert scores["n"] == 24
    assert len(training_records) == 4
    assert not {int(person[1:]) % 10 for person in training_records[-1]["person"]} & {3, 4, 5}
    assert "test" not in set(training_records[-1]["split"])
    assert min(scores["pixels"][f"map_{period}"] for period in ("2004_2006", "2007_2009", "2010_2012")) > 60


@pytest.mark.parametrize("has_training_data", [True, False])
def test_official_pair_counts_even_with_missing_photo(workspace, has_training_data):
    pair_samples = iter_pair_samples(missing_photos={(0, 0), (400, 0), (400, 1), (350, 1)})
    write_samples(workspace, pair_samples, iter_person_samples(15 * has_training_data))
    scores = train_and_evaluate(workspace, create_params())["vs"]
    assert (scores["n_pairs"], scores["n_pairs_lost"]) == (24, 3)
    assert 70 < scores["pca_lda" if has_training_data else "embedding"]["accuracy"] <= 100 * 22 / 24 + 0.001
    assert ("deep" in scores) == has_training_data
    assert len(AgeLabeledReader(workspace.dataset_directory)) == 60 * has_training_data


def test_training_sources_do_not_reduce_official_pairs(workspace):
    write_samples(workspace, iter_pair_samples(missing_photos=set()), iter_person_samples(15))
    params = create_params()
    scores = train_and_evaluate(workspace, params.copy_with(can=params.can.copy_with(sources=("mine",))))["vs"]
    assert (scores["n_pairs"], scores.get("n_pairs_lost", 0)) == (24, 0)


@pytest.mark.parametrize("person_count", [0, 2])
def test_too_few_people_give_no_score(workspace, person_count):
    unnamed_sample = (create_sample_record(500), create_crop_files(500, 30, 500))
    write_samples(workspace, iter_person_samples(person_count), [unnamed_sample])
    assert train_and_evaluate(workspace, create_params()) == {}
    run_stage(workspace, create_params(), "can", "study")
    assert json.loads(workspace.get_study_path("can").read_text()) == {}


@pytest.mark.slow
def test_study_does_not_fit_on_probes(workspace, training_records):
    write_samples(workspace, iter_person_samples(10))
    run_stage(workspace, create_params(), "can", "study")
    held_out_indices_by_fold = [
        set(range(40)) - {int(origin.split()[1].split(".")[0]) for origin in records["origin"]}
        for records in training_records[:30:3]
    ]
    assert sorted(index for indices in held_out_indices_by_fold for index in indices) == list(range(40))
    scores = json.loads(workspace.get_study_path("can").read_text())["mine"]
    assert scores["leave_photos_out"]["n"] == 40
    assert scores["leave_photos_out"]["pixels_sgd"]["rank1"] > 60
    assert "deep_untrained" in scores["unseen_people"]


def test_single_person_source_has_no_impostors(workspace):
    samples = [
        (replace(record, source="alone") if record.person == "p3" else record, files)
        for record, files in iter_person_samples()
    ]
    write_samples(workspace, samples)
    assert list(train_and_evaluate(workspace, create_params())) == ["mine"]


def test_verification_gap_falls_back_to_five_years(workspace):
    small_gap_samples = [
        (replace(record, age=record.age / 4, age_min=record.age / 4, age_max=record.age / 4), files)
        for record, files in iter_person_samples()
    ]
    write_samples(workspace, small_gap_samples)
    scores = train_and_evaluate(workspace, create_params())["mine"]
    assert scores["pairs_gap_years"] == 5
    assert scores["pixels"]["f_score"] > 80
    assert "rank1_gap10" not in scores["pixels"]


def test_single_photo_people_do_not_displace_small_source(workspace):
    large_source_samples = [
        (
            create_sample_record(index, source="crowd", person=f"c{min(index, index // 2 + 130)}"),
            create_crop_files(index, 30, index),
        )
        for index in range(200, 400)
    ]
    write_samples(workspace, iter_person_samples(4), large_source_samples)
    photos = IdentityDataset(
        IdentityShardReader(workspace.dataset_directory), create_params().faces, workspace.cache_directory, "cpu"
    )
    selected_records = photos.records[photos.limit_rows(np.ones(216, bool), 40)]
    assert (selected_records["source"] == "mine").sum() == 16
    assert (len(selected_records), selected_records["person"].value_counts().min()) == (40, 2)
