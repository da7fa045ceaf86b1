from ageline.datasets.cleaning.deduplication import create_leak_rejection
from ageline.datasets.cleaning.selection import SampleSelection
from ageline.datasets.publishing.statistics import compute_dataset_metrics
from ageline.datasets.sources.input_record import create_reject_record
from support.samples import create_sample_record


def test_leaks_are_counted_for_each_source_with_fixed_split():
    samples = [
        create_sample_record(0, source="held", split="test", split_basis="fixed"),
        create_sample_record(1, source="hashed"),
    ]
    reject = create_reject_record("leaked-0", "leaked", "a.jpg", create_leak_rejection("test", "held: a.jpg"))
    input_counts = {"held": 1, "hashed": 1, "leaked": 1}
    metrics = compute_dataset_metrics(SampleSelection(samples, rejects=[reject]), input_counts, list(input_counts))
    assert [metrics[name].get("leaks") for name in input_counts] == [0, None, 1]
