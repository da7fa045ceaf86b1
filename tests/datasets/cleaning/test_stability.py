"""Grouping of copies, stability of committed splits, and leak detection. These tests need no public data set."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from ageline.datasets.cleaning import similarity_search
from ageline.datasets.cleaning.selection import select_samples
from ageline.datasets.demo.faces import SyntheticPerson, render_synthetic_photo
from ageline.datasets.faces.aligner import AlignedFace
from ageline.datasets.faces.crop import encode_crop
from ageline.datasets.file_io import FileSlice
from ageline.datasets.hashing import hash_bytes
from ageline.datasets.publishing.carry_over import create_from_fields
from ageline.datasets.publishing.decisions import load_committed_decisions, write_decision_settings
from ageline.datasets.publishing.input_index import write_input_index
from ageline.datasets.publishing.lineage import ManifestIndex
from ageline.datasets.publishing.provenance import create_provenance
from ageline.datasets.publishing.publish import create_manifest_table, publish_dataset
from ageline.datasets.publishing.validation import validate_dataset
from ageline.datasets.sources.input_record import FaceInput
from ageline.datasets.tables.labels import create_age_range_label, create_exact_age_label, create_unknown_age_label
from ageline.schemas.build_settings import CropSettings
from ageline.schemas.params import parse_params
from ageline.schemas.record import FaceMeasurements, Hint
from support.alignment import align_inputs
from support.drawn import format_landmarks
from support.files import collect_test_source, write_files
from support.photos import encode_pil_image, load_astronaut_image
from support.samples import create_sample_record

SOURCES = {name: {"kind": "table", "path": name} for name in ("first", "second")}
PARAMS = parse_params({"sources": SOURCES, "crop": {"size_px": 64}, "split": {"val": 0.3, "test": 0.3}})


def l2_normalize(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.fixture
def create_outcomes(tmp_path):
    def create_aligned_inputs(embeddings, sharpness=None):
        """Return an (input, aligned face) pair per embedding. The crops are random noise, so none is a duplicate."""
        rng = np.random.default_rng(0)
        crops = [encode_crop(rng.integers(0, 256, (64, 64, 3), np.uint8), CropSettings()) for _ in embeddings]
        (tmp_path / "crops").write_bytes(b"".join(crops))
        outcomes = []
        offset = 0
        for index, (embedding, crop) in enumerate(zip(embeddings, crops, strict=True)):
            crop_slice = FileSlice(str(tmp_path / "crops"), offset, len(crop), hash_bytes(crop))
            offset += len(crop)
            measurements = create_from_fields(
                FaceMeasurements,
                vars(create_sample_record(index, sharpness=0.3 if sharpness is None else sharpness[index])),
            )
            face_input = FaceInput(
                f"first-{index:016d}", "first", f"{index}.jpg", create_exact_age_label(30), Hint(), crop_slice
            )
            outcomes.append((face_input, AlignedFace(measurements, crop_slice, embedding)))
        return outcomes

    return create_aligned_inputs


def select_and_commit(workspace, outcomes, params=PARAMS):
    selection = select_samples(outcomes, params, load_committed_decisions(workspace, params))
    write_input_index(workspace, selection.records, selection.rejects, create_provenance(workspace, params, selection))
    write_decision_settings(workspace, params, selection.records)
    return {record.key: (record.split, record.fold) for record in selection.samples}


def create_embedding_pairs(rng, cosines):
    """Return unit vectors in which rows `i` and `i + len(cosines)` have the similarity `cosines[i]`."""
    first, noise = l2_normalize(rng.normal(size=(2, len(cosines), 512)))
    noise = l2_normalize(noise - first * (first * noise).sum(axis=1, keepdims=True))
    return np.concatenate([first, cosines[:, None] * first + np.sqrt(1 - cosines[:, None] ** 2) * noise])


@pytest.mark.parametrize("seed", range(3))
def test_rounding_changes_no_committed_decision(workspace, create_outcomes, seed):
    rng = np.random.default_rng(seed)
    cosines = rng.uniform(0.3, 0.68, 150)
    sharpness = rng.uniform(0.08, 0.15, 300)
    original_outcomes = create_outcomes(create_embedding_pairs(np.random.default_rng(9), cosines), sharpness)
    rounded_cosines = cosines + rng.uniform(-0.02, 0.02, 150)
    rounded_sharpness = sharpness * rng.uniform(0.95, 1.05, 300)
    rounded_outcomes = create_outcomes(
        create_embedding_pairs(np.random.default_rng(9), rounded_cosines), rounded_sharpness
    )
    committed = select_and_commit(workspace, original_outcomes)
    assert {
        record.key: (record.split, record.fold) for record in select_samples(rounded_outcomes, PARAMS).samples
    } != committed
    assert select_and_commit(workspace, rounded_outcomes) == committed


def test_leak_or_new_seed_overrides_committed_split(workspace, create_outcomes):
    unrelated_outcomes = create_outcomes(create_embedding_pairs(np.random.default_rng(0), np.zeros(20)))
    committed = select_and_commit(workspace, unrelated_outcomes)
    reseeded_params = PARAMS.copy_with(split=PARAMS.split.copy_with(seed=1))
    assert select_and_commit(workspace, unrelated_outcomes, reseeded_params) != committed
    assert select_and_commit(workspace, unrelated_outcomes) == committed
    leaking_outcomes = create_outcomes(create_embedding_pairs(np.random.default_rng(0), np.full(20, 0.8)))
    assignments = list(select_and_commit(workspace, leaking_outcomes).values())
    assert assignments[:20] == assignments[20:]
    assert all(assignment in list(committed.values())[index::20] for index, assignment in enumerate(assignments[:20]))


@pytest.mark.parametrize("max_exact_rows", [0, 10**6])
def test_leaks_missed_by_pair_search_are_detected(create_outcomes, monkeypatch, max_exact_rows):
    """With MAX_NEIGHBORS=1, both the exact and the approximate search miss most pairs."""
    monkeypatch.setattr(similarity_search, "MAX_EXACT_SEARCH_ROWS", max_exact_rows)
    monkeypatch.setattr(similarity_search, "MAX_NEIGHBORS", 1)
    monkeypatch.setattr(similarity_search, "SEARCH_BLOCK_ROWS", 64)
    rng = np.random.default_rng(0)
    centers = l2_normalize(rng.normal(size=(40, 1, 32)))
    embeddings = l2_normalize(centers + 0.65 * l2_normalize(rng.normal(size=(40, 8, 32)))).reshape(-1, 32)
    samples = select_samples(create_outcomes(embeddings), PARAMS).samples
    test_indices, train_indices = (
        [int(sample.key[-16:]) for sample in samples if sample.split == split] for split in ("test", "train")
    )
    assert min(len(test_indices), len(train_indices)) > 40
    assert (embeddings[test_indices] @ embeddings[train_indices].T).max() <= 0.7


@pytest.mark.parametrize("max_exact_rows", [0, 10**6])
def test_pair_count_is_linear_in_near_identical_faces(max_exact_rows):
    rng = np.random.default_rng(0)
    embeddings = l2_normalize(rng.normal(size=32) + 0.05 * rng.normal(size=(3000, 32)))
    pairs = similarity_search.find_similar_pairs(embeddings, 0.6, max_exact_rows)
    assert 3000 <= len(pairs.first) <= (similarity_search.MAX_NEIGHBORS + 1) * 3000


def create_label(age, basis):
    return create_age_range_label(age - 3, age + 3) if basis == "range" else create_exact_age_label(age, basis)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([("first", 30, "stated"), ("second", 31, "stated")], [0]),
        ([("first", 30, "estimated"), ("second", 30, "stated")], [0]),
        ([("first", 30, "estimated"), ("second", 38, "stated")], [1]),
        ([("first", 30, "stated"), ("second", 38, "estimated")], [0]),
        ([("first", 30, "estimated"), ("second", 38, "estimated")], [0]),
        ([("first", 30, "estimated"), ("first", 38, "estimated")], []),
        ([("first", 30, "stated"), ("second", 38, "stated")], []),
        ([("first", 30, "stated"), ("second", 31.2, "stated")], [0]),
        ([("first", 30, "stated"), ("second", 31, "stated"), ("second", 29, "stated")], [0]),
        ([("first", 30, "stated"), ("second", 30, "stated"), ("second", 45, "stated")], [0]),
        ([("first", 22, "stated"), ("second", 28, "range")], [0]),
        ([("first", 22, "estimated"), ("second", 28, "range")], [0]),
        ([("first", 28, "range"), ("second", 22, "stated")], [1]),
    ],
)
def test_deduplication_keeps_most_reliable_label(create_outcomes, labels, expected):
    ((face_input, face),) = create_outcomes(l2_normalize(np.ones((1, 8))))
    copies = [
        (FaceInput(str(index), source, face_input.origin, create_label(age, basis), Hint(), face_input.blob), face)
        for index, (source, age, basis) in enumerate(labels)
    ]
    assert [int(record.key) for record in select_samples(copies, PARAMS).samples] == expected


def test_group_key_groups_photos_without_setting_person(workspace, create_outcomes):
    names = ("20/111/7-0.jpg", "25/112/7-1.jpg", "20/111/8-0.jpg")
    inputs = collect_test_source(
        workspace, "afad", write_files(workspace.root / "afad", {name: name for name in names}), "first"
    )
    faces = [face for _, face in create_outcomes(np.eye(3))]
    samples = {
        record.origin: record for record in select_samples(list(zip(inputs.photos, faces, strict=True)), PARAMS).samples
    }
    assert samples[names[0]].group == samples[names[1]].group != samples[names[2]].group
    assert {record.person for record in samples.values()} == {None}


def transpose_landmarks(landmarks, size, transposition):
    """Return where `Image.transpose` moves each point, in the same order."""
    indices = np.arange(size[0] * size[1], dtype=np.int32).reshape(size[::-1])
    transposed_indices = np.asarray(Image.fromarray(indices).transpose(transposition))
    return [np.argwhere(transposed_indices == indices[y, x])[0][::-1] for x, y in landmarks]


@pytest.mark.parametrize("backend_name", ["supplied", "insightface"])
@pytest.mark.parametrize("seed", range(2))
def test_rotated_flipped_and_reencoded_copies_share_group(workspace, backend_name, seed):
    rng = np.random.default_rng(seed)
    pixels, landmarks = render_synthetic_photo(SyntheticPerson(seed, is_female=True), 30, rng)
    image = Image.fromarray(pixels)
    if backend_name == "insightface":
        image = load_astronaut_image().crop(rng.integers([0, 0, 350, 300], [100, 1, 512, 512]).tolist())
    landmarks = landmarks.round().astype(int)
    files = {"original.png": encode_pil_image(image, "PNG")}
    rows = [("original.png", landmarks)]
    for transposition in Image.Transpose:
        image_format = rng.choice(["JPEG", "WEBP", "PNG"])
        name = f"{transposition.name}.{image_format}"
        files[name] = encode_pil_image(image.transpose(transposition), image_format, quality=int(rng.integers(80, 96)))
        rows.append((name, transpose_landmarks(landmarks, image.size, transposition)))
    landmarks_by_name = {name: format_landmarks(points) * (backend_name == "supplied") for name, points in rows}
    table = "file,age,landmarks\n" + "".join(f"{name},30,{text}\n" for name, text in landmarks_by_name.items())
    inputs = collect_test_source(
        workspace, "table", write_files(workspace.root / "set", files | {"t.csv": table}), "first"
    ).photos
    params = parse_params(
        {"sources": SOURCES, "faces": {"backend": backend_name}, "clean": {"remove_duplicates": False}}
    )
    selection = select_samples(align_inputs(workspace, params, inputs), params)
    assert len(selection.samples) == 8
    assert len({record.group for record in selection.samples}) == 1


def fix_splits(outcomes, splits):
    return [(replace(record, fixed_split=split), face) for (record, face), split in zip(outcomes, splits, strict=True)]


@pytest.mark.parametrize("seed", range(5))
def test_fixed_splits_hold_without_leaks_and_on_rebuild(workspace, create_outcomes, seed):
    rng = np.random.default_rng(seed)
    people = l2_normalize(rng.normal(size=(20, 512)))[rng.integers(20, size=80)]
    embeddings = l2_normalize(people + rng.uniform(0.3, 1.2, (80, 1)) * l2_normalize(rng.normal(size=(80, 512))))
    splits = rng.choice(["train", "train", "val", "test", None], 80)
    outcomes = fix_splits(create_outcomes(embeddings, sharpness=rng.choice([0.3, 0.3, 0.01], 80)), splits)
    selection = select_samples(outcomes, PARAMS)
    validate_dataset(create_manifest_table(selection.samples), selection, {"first": 80}, 5)
    fixed_splits = {record.key: record.fixed_split for record, _ in outcomes}
    assert all(fixed_splits[sample.key] in (None, sample.split) for sample in selection.samples)
    assert {reject.split for reject in selection.rejects if reject.reason == "leak"} - {"val"} == {"train"}
    assert "test" not in {reject.split for reject in selection.rejects}
    assert select_and_commit(workspace, outcomes) == select_and_commit(workspace, outcomes)


def test_only_same_person_pairs_across_fixed_splits_are_leaks(create_outcomes):
    embeddings = create_embedding_pairs(np.random.default_rng(0), np.array([0.5, 0.69, 0.72]))
    selection = select_samples(fix_splits(create_outcomes(embeddings), ["train"] * 3 + ["test"] * 3), PARAMS)
    (reject,) = selection.rejects
    assert (reject.origin, reject.reason) == ("2.jpg", "leak")
    assert "first: 5.jpg" in reject.detail


def test_new_training_source_does_not_reduce_committed_test_set(workspace, create_outcomes):
    outcomes = create_outcomes(create_embedding_pairs(np.random.default_rng(0), np.full(20, 0.9)))
    before = select_and_commit(workspace, outcomes[:20])
    after = select_and_commit(workspace, outcomes[:20] + fix_splits(outcomes[20:], ["train"] * 20))
    test_keys = {key for key, (split, _) in before.items() if split == "test"}
    assert test_keys == {key for key, (split, _) in after.items() if split == "test"} != set()
    assert len(after) == 40 - len(test_keys)


def test_changing_source_split_replaces_committed_splits(workspace, create_outcomes):
    outcomes = create_outcomes(l2_normalize(np.random.default_rng(0).normal(size=(30, 512))))
    hashed = select_and_commit(workspace, outcomes)
    test_params = PARAMS.copy_with(sources={"first": PARAMS.sources["first"].copy_with(split="test")})
    fixed = select_and_commit(workspace, fix_splits(outcomes, ["test"] * 30), test_params)
    assert fixed == {key: ("test", fold) for key, (_, fold) in hashed.items()}
    assert select_and_commit(workspace, outcomes) == hashed


def create_copies(outcomes, **changes):
    return [
        (replace(record, key=f"copy{record.key}", origin=f"copy {record.origin}", **changes), face)
        for record, face in outcomes
    ]


@pytest.mark.parametrize("split", ["train", "val"])
def test_fixed_copy_passes_on_its_split_but_displaces_no_committed_test_sample(workspace, create_outcomes, split):
    outcomes = create_outcomes(l2_normalize(np.random.default_rng(0).normal(size=(20, 512))))
    copies = create_copies(outcomes, source="second", fixed_split=split)
    assert {sample.split for sample in select_samples(outcomes + copies, PARAMS).samples} == {split}
    before = select_and_commit(workspace, outcomes)
    test_keys = {key for key, assignment in before.items() if assignment[0] == "test"}
    after = select_and_commit(
        workspace, outcomes + create_copies(outcomes, fixed_split=split, label=create_exact_age_label(70))
    )
    assert test_keys == {key for key, assignment in after.items() if assignment[0] == "test"} != set()


def test_labeled_copy_is_preferred_to_earlier_unlabeled_one(create_outcomes):
    outcomes = create_outcomes(np.eye(1, 512))
    unlabeled = create_copies(outcomes, label=create_unknown_age_label())
    selection = select_samples(
        unlabeled + create_copies(unlabeled, source="second", label=outcomes[0][0].label), PARAMS
    )
    assert [sample.age for sample in selection.samples] == [30]


def test_copies_in_fixed_test_split_are_kept_and_linked(workspace, create_outcomes):
    outcomes = fix_splits(create_outcomes(np.eye(2, 512)), ["test"] * 2)
    copies = create_copies(outcomes[:1])
    selection = select_samples(outcomes + copies + create_copies(copies, fixed_split="train"), PARAMS)
    publish_dataset(
        workspace.dataset_directory, PARAMS.crop, [], create_manifest_table(selection.samples), selection.rejects
    )
    index = ManifestIndex(workspace.dataset_directory)
    duplicate_counts = {entry.origin: (entry.reason, len(index.list_duplicates(entry))) for entry in index.entries}
    assert duplicate_counts == {
        "0.jpg": (None, 2),
        "copy 0.jpg": (None, 2),
        "copy copy 0.jpg": ("leak", 2),
        "1.jpg": (None, 0),
    }
