"""The checks that a selection must pass before publication: reject limits, expectations, leaks and input counts."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import pyarrow as pa

from ...schemas.errors import AgelineError
from ...schemas.reasons import Reason, RejectRecord
from ...schemas.sources import Source
from ...schemas.workspace import Workspace
from ..cleaning.selection import SampleSelection
from ..faces.quality import QUALITY_REASONS
from ..person_names import get_fuzzy_identity_key
from ..sources.registry import get_source_kind
from .decisions import read_source_input_index

MAX_REPORTED_FAILURES = 20


def iter_max_loss_messages(
    input_counts: dict[str, int], rejects: list[RejectRecord], sources: dict[str, Source], workspace: Workspace
) -> Iterator[str]:
    """Yield message lines for each source whose lost fraction exceeds `max_loss`."""
    for source_name, input_count in input_counts.items():
        source_rejects = [reject for reject in rejects if reject.source == source_name]
        input_count -= count_unselected(source_rejects)
        source_rejects = sorted(list_losses(source_rejects, sources[source_name]))
        rejected_fraction = len(source_rejects) / max(input_count, 1)
        max_loss = get_max_loss(sources[source_name], workspace)
        if rejected_fraction > max_loss:
            message = (
                f"Source {source_name} has {len(source_rejects):,} of {input_count:,} inputs rejected "
                f"({rejected_fraction:.1%}), which exceeds sources.{source_name}.max_loss={max_loss:g}:"
            )
            yield message
            yield from (f"  {line}" for line in iter_reject_reason_messages(source_rejects))


def count_unselected(rejects: list[RejectRecord]) -> int:
    """Return the number of inputs that `max_samples` excludes, which are not in the denominator of `max_loss`."""
    return sum(reject.reason == Reason.NOT_SELECTED for reject in rejects)


def list_losses(rejects: list[RejectRecord], source: Source) -> list[RejectRecord]:
    """Return the `rejects` that count toward `max_loss`. With `each_face`, poor faces in the background do not."""
    ignored_reasons = (Reason.FORGOTTEN, Reason.NOT_SELECTED, *(QUALITY_REASONS if source.each_face else ()))
    return [reject for reject in rejects if reject.reason not in ignored_reasons]


def check_file_count(workspace: Workspace, source_name: str, source: Source, file_count: int) -> None:
    """Raise if `file_count` is below the published sample count by more than `max_loss`, as in a partial copy."""
    sample_count = len({entry.id for entry in read_source_input_index(workspace, source_name) if entry.is_kept})
    if file_count < (1 - get_max_loss(source, workspace)) * sample_count:
        raise AgelineError(
            f"Source {source_name} has {sample_count:,} published samples, but only {file_count:,} inputs are at "
            f"{source.path}. Restore the missing files or, to drop their samples, build once with "
            f"sources.{source_name}.max_loss=1. The data set is unchanged."
        )


def get_max_loss(source: Source, workspace: Workspace) -> float:
    """Return the `max_loss` of `source`, or the default of its kind."""
    return get_source_kind(source.kind, workspace).max_loss if source.max_loss is None else source.max_loss


def iter_reject_reason_messages(rejects: list[RejectRecord]) -> Iterator[str]:
    """Yield a line for each reason in `rejects`, most frequent first, with its count and an example."""
    for reason, count in Counter(reject.reason for reject in rejects).most_common():
        example = next(reject for reject in rejects if reject.reason == reason)
        message = f"{count:,} {reason}, such as {example.origin} ({example.detail})"
        yield message


def count_leaked_faces(selection: SampleSelection) -> int:
    """Return the number of test faces whose cosine to a training face exceeds SAME_PERSON_COSINE."""
    splits = {sample.key: sample.split for sample in selection.samples}
    ordered_pairs = (ordered for pair in selection.same_person_pairs for ordered in (pair, pair[::-1]))
    return len({first for first, second in ordered_pairs if (splits[first], splits[second]) == ("test", "train")})


def validate_dataset(
    manifest: pa.Table, selection: SampleSelection, input_counts: dict[str, int], fold_count: int
) -> None:
    """Raise `AgelineError` if an expectation fails, a split or fold leaks, or an input is neither kept nor rejected."""
    from ...schemas.expectations import list_failed_expectations

    failures = [
        *list_failed_expectations(manifest, fold_count),
        *_iter_leak_messages(selection),
        *_iter_count_mismatch_messages(selection, input_counts),
    ]
    if failures:
        reported_failures = failures[:MAX_REPORTED_FAILURES]
        raise AgelineError(
            "The data set failed validation, and was not published:\n  " + "\n  ".join(reported_failures)
        )


def _iter_leak_messages(selection: SampleSelection) -> Iterator[str]:
    assignments = {sample.key: (sample.split, sample.fold) for sample in selection.records}
    keys_by_shared_value: dict[tuple[str, str], list[str]] = defaultdict(list)
    for record in selection.records:
        keys_by_shared_value["group", record.group].append(record.key)
        keys_by_shared_value["file", record.sha256].append(record.key)
    for sample in selection.samples:
        if sample.person:
            keys_by_shared_value["person", get_fuzzy_identity_key(sample.source, sample.person)].append(sample.key)
    for (kind, value), keys in keys_by_shared_value.items():
        if mismatched_keys := [key for key in keys if assignments[key] != assignments[keys[0]]]:
            yield f"{kind} {value} lies in several splits or folds: {keys[0]} and {mismatched_keys[0]}"
    for first, second in selection.same_person_pairs:
        if assignments[first] != assignments[second]:
            yield f"a same-person pair lies in several splits or folds: {first} and {second}"


def _iter_count_mismatch_messages(selection: SampleSelection, input_counts: dict[str, int]) -> Iterator[str]:
    outcome_counts = Counter(record.source for record in (*selection.records, *selection.rejects))
    for source_name, input_count in input_counts.items():
        outcome_count = outcome_counts[source_name]
        if outcome_count != input_count:
            yield f"source {source_name} has {input_count} inputs, but {outcome_count} were kept or rejected"
