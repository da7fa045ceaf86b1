"""Computes a build's sample and reject counts, and writes them as DVC metrics and as a text summary."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, get_args

from ...schemas.build_settings import TOTALS_KEY
from ...schemas.dataset_files import Provenance, get_index_path
from ...schemas.params import Params
from ...schemas.reasons import Reason
from ...schemas.record import Modality, Record, Split
from ...schemas.workspace import Workspace
from ..cleaning.selection import SampleSelection
from ..file_io import write_json
from ..hashing import hash_json
from .decisions import write_decision_settings
from .input_index import write_input_index
from .validation import count_leaked_faces

# The headline metrics, of each source and of the whole data set.
SOURCE_METRIC_KEYS = ("kept", "rejected", "leaks", "left_out")
TOTAL_METRIC_KEYS = ("kept", "test_faces_near_train", "test_fingerprint")


def compute_dataset_metrics(
    selection: SampleSelection, input_counts: dict[str, int], source_names: list[str]
) -> dict[str, Any]:
    """Return the metrics of each source, and the totals. A source without an entry in `input_counts` is `left_out`."""
    metrics: dict[str, Any] = {}
    for source_name in source_names:
        if source_name not in input_counts:
            metrics[source_name] = {"left_out": 1}
            continue
        reason_counts = Counter(str(reject.reason) for reject in selection.rejects if reject.source == source_name)
        samples = [sample for sample in selection.records if sample.source == source_name]
        sample_counts = _compute_sample_counts(input_counts[source_name], samples)
        if reason_counts[Reason.LEAK] or any(sample.split_basis == "fixed" for sample in samples):
            sample_counts["leaks"] = reason_counts[Reason.LEAK]
        metrics[source_name] = sample_counts | {"reasons": dict(sorted(reason_counts.items()))}
    test_rows: list[Any] = [
        (sample.key, sample.sha256, sample.age_min, sample.age_max)
        for sample in selection.samples
        if sample.split == "test"
    ]
    test_rows += [(sample.key, sample.sha256) for sample in selection.annotated if sample.split == "test"]
    metrics[TOTALS_KEY] = _compute_sample_counts(sum(input_counts.values()), selection.records) | {
        "largest_group": max(Counter(sample.group for sample in selection.records).values(), default=0),
        "test_faces_near_train": count_leaked_faces(selection),
        "test_fingerprint": hash_json(test_rows)[:12],
    }
    return metrics


def write_dataset_metrics(
    workspace: Workspace, params: Params, selection: SampleSelection, metrics: dict[str, Any], provenance: Provenance
) -> None:
    """Write the data set's files under `metrics/`: index checksums, the input index, all metrics and the headlines."""
    # MD5 is DVC's checksum. `diff` compares these with `dvc.lock` to detect models that were trained on other shards.
    index_checksums = {}
    for modality in get_args(Modality):
        index_bytes = get_index_path(workspace.dataset_directory, modality).read_bytes()
        index_checksums[modality] = hashlib.md5(index_bytes, usedforsecurity=False).hexdigest()
    write_json(workspace.get_detail_directory("dataset") / "indexes.json", index_checksums)
    write_input_index(workspace, selection.records, selection.rejects, provenance)
    write_decision_settings(workspace, params, selection.records)
    write_json(workspace.get_scores_path("dataset"), metrics)
    headlines = {}
    for name, counts in metrics.items():
        headline_keys = TOTAL_METRIC_KEYS if name == TOTALS_KEY else SOURCE_METRIC_KEYS
        headlines[name] = {key: counts[key] for key in headline_keys if key in counts}
    write_json(workspace.get_metrics_path("dataset"), headlines)


def format_build_summary(metrics: dict[str, Any]) -> list[str]:
    """Return a line for each built source in `metrics`, with its counts by split and by reject reason."""
    messages = []
    for name, counts in metrics.items():
        if name != TOTALS_KEY and "kept" in counts:
            split_detail = ", ".join(f"{counts[split]:,} {split}" for split in get_args(Split))
            reason_detail = ", ".join(f"{count:,} {reason}" for reason, count in counts["reasons"].items()) or "none"
            message = f"{name}: kept {counts['kept']:,} of {counts['inputs']:,} ({split_detail}); "
            message += f"rejected {reason_detail}."
            messages.append(message)
    return messages


def _compute_sample_counts(input_count: int, samples: Sequence[Record]) -> dict[str, Any]:
    split_counts = Counter(sample.split for sample in samples)
    return {
        "inputs": input_count,
        "kept": len(samples),
        "rejected": input_count - len(samples),
        **{split: split_counts[split] for split in get_args(Split)},
        "groups": len({sample.group for sample in samples}),
    }
