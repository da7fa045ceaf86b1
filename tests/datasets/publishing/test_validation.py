import pytest

from ageline.datasets.cleaning.selection import SampleSelection
from ageline.datasets.publishing.publish import create_manifest_table
from ageline.datasets.publishing.validation import count_leaked_faces, validate_dataset
from ageline.schemas.errors import AgelineError
from support.samples import create_sample_record


def validate_samples(samples, input_count=None, same_person_pairs=()):
    selection = SampleSelection(samples, same_person_pairs=list(same_person_pairs))
    input_counts = {"mine": len(samples) if input_count is None else input_count}
    validate_dataset(create_manifest_table(samples), selection, input_counts, fold_count=5)


def test_valid_manifest_passes():
    validate_samples(
        [create_sample_record(1), create_sample_record(2, age=None, age_min=10.0, age_max=14.0, age_basis="range")]
    )


@pytest.mark.parametrize(
    ("changes", "expectation"),
    [
        ({"age": None}, r"not_be_null\(age\)"),
        ({"age": 130.0, "age_max": 130.0}, r"be_between\(age\)"),
        ({"age_min": 50.0}, r"greater_than_b\(age_max, age_min\)"),
        ({"split": "dev"}, r"be_in_set\(split\)"),
        ({"fold": 5}, r"be_between\(fold\)"),
        ({"key": "a.b"}, r"match_regex\(key\)"),
        ({"key": create_sample_record(1).key}, r"be_unique\(key\)"),
        ({"modality": "clips"}, r"not_be_null\(frames\)"),
        ({"det_score": None}, r"not_be_null\(det_score\)"),
        ({"landmarks_xy": None}, r"not_be_null\(landmarks_xy\)"),
    ],
)
def test_failed_expectation_reports_key(changes, expectation):
    invalid_sample = create_sample_record(2, **changes)
    with pytest.raises(AgelineError, match=f"{expectation} fails for .*{invalid_sample.key}"):
        validate_samples([create_sample_record(1), invalid_sample])


def test_empty_manifest_fails():
    with pytest.raises(AgelineError, match="row_count"):
        validate_samples([])


@pytest.mark.parametrize("shared_fields", [{"group": "g"}, {"sha256": "0" * 64}, {"person": "Marie Curie"}])
def test_group_in_two_splits_fails(shared_fields):
    with pytest.raises(AgelineError, match="lies in several splits"):
        validate_samples(
            [create_sample_record(0, **shared_fields), create_sample_record(5, split="test", **shared_fields)]
        )


def test_test_face_near_training_face_is_counted_and_fails():
    samples = [create_sample_record(0), create_sample_record(5, split="test")]
    pairs = [(samples[0].key, samples[1].key)]
    assert count_leaked_faces(SampleSelection(samples, same_person_pairs=pairs)) == 1
    with pytest.raises(AgelineError, match="same-person pair lies in several splits"):
        validate_samples(samples, same_person_pairs=pairs)


def test_unaccounted_input_fails():
    with pytest.raises(AgelineError, match="has 2 inputs, but 1 were kept or rejected"):
        validate_samples([create_sample_record(1)], input_count=2)
