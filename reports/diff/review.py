"""Assembles the comparison of two revisions: the findings first, and then one section per kind of change."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ...schemas.build_settings import TOTALS_KEY
from ...schemas.methods.base import Scores
from .changes import compare_custom_metrics, compute_sample_changes, iter_changed_settings
from .revision import Revision, list_compared_methods
from .scores import ScoreChange, ScoreComparison, compare_scores
from .staleness import find_stale_stages

ACCEPT_ALL = "all"
SCORE_COMPARISON_NOTE = (
    "Change and noise are computed on the samples that both revisions scored with the same labels. Noise is the "
    "half-width of a 95% confidence interval, from a paired bootstrap over groups and the variance between seeds."
)
CUSTOM_METRICS_NOTE = "No stage of Ageline writes these files, so their changes get no verdict."
UNKNOWN_SEED_SD_NOTE = "~ The variance between seeds was not measured, so the score's bootstrap variance is used."

DiffRow = tuple[str, ...]


class DiffSection(NamedTuple):
    title: str
    table: list[DiffRow] = []
    """The first row is the header."""
    note: str = ""


class DiffReport(NamedTuple):
    findings: list[str]
    sections: list[DiffSection]
    passes_check: bool


def compare_revisions(old: Revision, new: Revision, accepted_methods: Collection[str] = ()) -> DiffReport:
    """Return the changes in test sets, settings, samples and scores from `old` to `new`, and the stale stages of `new`.

    Lost or incomparable scores pass the check only if `accepted_methods` contains their method or ACCEPT_ALL.
    """
    setting_rows = list(iter_changed_settings(old, new))
    sample_changes = compute_sample_changes(old, new)
    comparisons = list(compare_scores(old, new, sample_changes.relabeled_keys))
    stale_stages = find_stale_stages(new)
    test_set_rows = list(_iter_changed_test_sets(old, new))
    sample_rows = list(sample_changes.iter_rows())
    custom_changes = list(compare_custom_metrics(old, new))
    has_regression = any(comparison.change == ScoreChange.WORSE for comparison in comparisons)
    unverified_methods = {score.method for score in (*comparisons, *custom_changes) if score.needs_acceptance}
    unaccepted_methods = sorted(
        name for name in unverified_methods if name not in accepted_methods and ACCEPT_ALL not in accepted_methods
    )
    change_counts = Counter(comparison.change for comparison in comparisons)
    counts_text = ", ".join(
        f"{change_counts[change]} {change.value}" for change in ScoreChange if change_counts[change]
    )

    findings = []
    sections = []
    if test_set_rows:
        findings.append("The test set changed, so scores over the full set are not comparable.")
        sections.append(DiffSection("Test sets", [("Test set", "Before", "After"), *test_set_rows]))
    if stale_stages:
        findings.append(f"The metrics of {new.name} are stale. Run `dvc repro`, and commit.")
        stale_rows = [(name, "; ".join(causes)) for name, causes in stale_stages.items()]
        sections.append(DiffSection("Stale", [("Stage", "Why"), *stale_rows]))
    prefix = "Regression. " if has_regression else ""
    findings.append(f"{prefix}Scores from {old.name} to {new.name}: {counts_text or 'none'}.")
    if unaccepted_methods:
        flags = " ".join(f"--accept {name}" for name in unaccepted_methods)
        findings.append(
            f"Scores of {', '.join(unaccepted_methods)} are lost or not comparable. "
            f"If that is intended, pass `{flags}`."
        )
    sections.append(_create_diff_section("Settings", ("Setting", "Before", "After"), setting_rows))
    sections.append(_create_diff_section("Samples", ("Source", "Change", "Count", "Of which"), sample_rows))
    sections.append(_create_scores_section(comparisons))
    if custom_changes:
        table = [("File", "Score", "Before", "After"), *custom_changes]
        sections.append(DiffSection("Other metrics", table, CUSTOM_METRICS_NOTE))
    return DiffReport(findings, sections, not (has_regression or stale_stages or unaccepted_methods))


def _create_diff_section(title: str, header: DiffRow, rows: list) -> DiffSection:
    return DiffSection(title, [header, *rows]) if rows else DiffSection(title, note="No change.")


def _iter_changed_test_sets(old: Revision, new: Revision) -> Iterator[DiffRow]:
    """Yield the name and both sizes of each test set whose fingerprint changed, if both revisions have metrics."""
    old_totals, new_totals = (revision.load_scores("dataset").get(TOTALS_KEY, {}) for revision in (old, new))
    if not (old_totals and new_totals):
        return
    if old_totals.get("test_fingerprint") != new_totals.get("test_fingerprint"):
        yield "the test split", _format_test_set_size(old_totals, "test"), _format_test_set_size(new_totals, "test")
    for method in list_compared_methods(old, new):
        old_sets = old.load_test_set_scores(method)
        new_sets = new.load_test_set_scores(method)
        for set_name in new_sets | old_sets:
            old_scores = old_sets.get(set_name, {})
            new_scores = new_sets.get(set_name, {})
            if old_scores.get("test_fingerprint") != new_scores.get("test_fingerprint"):
                old_size = _format_test_set_size(old_scores, "n")
                new_size = _format_test_set_size(new_scores, "n")
                yield f"{method} on {set_name}", old_size, new_size


def _format_test_set_size(scores: Scores, key: str) -> str:
    return f"{scores.get(key, scores.get('n_pairs', 0)):,}"


def _create_scores_section(comparisons: list[ScoreComparison]) -> DiffSection:
    changed_scores = [score for score in comparisons if score.change != ScoreChange.UNCHANGED or score.old != score.new]
    if not changed_scores:
        return DiffSection("Scores", note="No change.")
    changed_scores.sort(key=lambda score: list(ScoreChange).index(score.change))
    header = "Method", "Test set", "Score", "Before", "After", "Shared", "Change", "Noise", "Verdict"
    note = SCORE_COMPARISON_NOTE
    if not all(score.has_seed_spread for score in changed_scores):
        note += f" {UNKNOWN_SEED_SD_NOTE}"
    return DiffSection("Scores", [header, *map(_format_comparison_row, changed_scores)], note)


def _format_comparison_row(score: ScoreComparison) -> DiffRow:
    digits = score.metric.digits
    old_value, new_value = ("" if value is None else f"{value:.{digits}f}" for value in (score.old, score.new))
    change = ""
    noise = ""
    if score.difference:
        change = f"{score.difference.change:+.{digits}f}"
        noise = f"{'±' if score.has_seed_spread else '~'}{score.difference.margin_of_error:.{digits}f}"
    shared_count = "" if score.shared_count is None else f"{score.shared_count:,}"
    verdict = ": ".join(filter(None, (score.change.value, score.detail)))
    return score.method, score.set_name, score.metric.name, old_value, new_value, shared_count, change, noise, verdict
