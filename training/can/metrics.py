"""Retrieval, verification and calibration metrics, and the official protocols of CACD and CACD-VS.

A table of trials has a row for each verification pair, with the columns `score`, `same`, `fold` and `group`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import rankdata

from ...schemas.record import RetrievalRole, VerificationPairRole
from ..metrics import bootstrap_metric, compute_pair_f_score
from .data import IdentityDataset
from .model import FaceEmbeddings

# For each rank-1 metric, the minimum age gap between a probe and the gallery photos of its person.
RANK1_GAPS_YEARS = {"rank1": 0, "rank1_gap10": 10, "rank1_gap20": 20}
MAX_RETRIEVAL_BATCH_SCORES = 2**22  # Bounds the size of a score matrix in memory.
CALIBRATION_BIN_COUNT = 10
CACD_QUERY_YEAR = 2013
CACD_GALLERY_YEARS = ((2004, 2006), (2007, 2009), (2010, 2012))
CACD_TEST_RANKS = (3, 4, 5)  # The values of `RetrievalRole.rank` that mark the benchmark's test people.


def evaluate_retrieval(
    embeddings: FaceEmbeddings,
    person_indices: np.ndarray,
    ages: np.ndarray,
    probe_mask: np.ndarray,
    gallery_mask: np.ndarray,
) -> pd.DataFrame:
    """Return each probe's rank-1 results and average precision in percent, indexed by its row.

    A value is NaN if the gallery has no genuine photo or no impostor. A probe is excluded from its own gallery. For a
    metric with an age gap, so are the genuine photos that are closer in age; all impostors stay. In a tie, the impostor
    ranks first.
    """
    probe_rows = np.flatnonzero(probe_mask)
    gallery_rows = np.flatnonzero(gallery_mask)
    gallery_people = person_indices[gallery_rows]
    gallery_ages = ages[gallery_rows]
    results = []
    for batch in np.array_split(probe_rows, 1 + len(probe_rows) * len(gallery_rows) // MAX_RETRIEVAL_BATCH_SCORES):
        for probe, scores in zip(batch, embeddings.compute_score_matrix(batch, gallery_rows), strict=True):
            is_genuine = (gallery_people == person_indices[probe]) & (gallery_rows != probe)
            impostor_scores = np.sort(scores[gallery_people != person_indices[probe]])
            order = np.argsort(-scores[is_genuine])
            # These three have a value for each genuine photo, in descending order of score.
            impostors_above = len(impostor_scores) - impostor_scores.searchsorted(scores[is_genuine][order])
            age_gaps = np.abs(gallery_ages[is_genuine] - ages[probe])[order]
            genuine_ranks = np.arange(1, len(impostors_above) + 1)
            rank1_results = [impostors_above[age_gaps >= min_gap][:1] == 0 for min_gap in RANK1_GAPS_YEARS.values()]
            precisions = genuine_ranks / (genuine_ranks + impostors_above)
            results.append(
                [
                    100 * values.mean() if len(values) and len(impostor_scores) else np.nan
                    for values in (*rank1_results, precisions)
                ]
            )
    return pd.DataFrame(results, probe_rows, [*RANK1_GAPS_YEARS, "map"], float)


def compute_verification_metrics(trials: pd.DataFrame, seed: int | None) -> dict[str, Any]:
    """Return `accuracy`, `auc` and `f_score` in percent. With a `seed`, `f_score` has a bootstrap interval."""
    is_accepted = classify_trials(trials)
    if is_accepted is None:
        return {}
    scores = trials["score"].to_numpy()
    is_genuine = trials["same"].to_numpy()
    compute_f_score = partial(
        compute_pair_f_score, *np.array([is_accepted & is_genuine, is_accepted, is_genuine], float)
    )
    mann_whitney_u = rankdata(scores)[is_genuine].sum() - is_genuine.sum() * (is_genuine.sum() + 1) / 2
    metrics = {
        "accuracy": 100 * np.mean(is_accepted == is_genuine),
        "auc": 100 * mann_whitney_u / is_genuine.sum() / (~is_genuine).sum(),
    }
    if seed is None:
        return metrics | {"f_score": compute_f_score(np.ones(len(is_genuine)))}
    return metrics | bootstrap_metric("f_score", compute_f_score, trials["group"].to_numpy(), seed)


def classify_trials(trials: pd.DataFrame) -> np.ndarray | None:
    """Return a mask of the pairs that are accepted as genuine, or None if `trials` has only one fold or one class.

    The threshold for a fold is the one with the highest accuracy on the other folds.
    """
    scores = trials["score"].to_numpy()
    is_genuine = trials["same"].to_numpy()
    folds = trials["fold"].to_numpy()
    if len(set(folds)) < 2 or len(set(is_genuine)) < 2:
        return None
    is_accepted = np.zeros(len(scores), bool)
    for fold in set(folds):
        fold_mask = folds == fold
        threshold = _choose_verification_threshold(scores[~fold_mask], is_genuine[~fold_mask])
        is_accepted[fold_mask] = scores[fold_mask] > threshold
    return is_accepted


def compute_calibration_error(log_odds: np.ndarray, is_genuine: np.ndarray) -> float:
    """Return the expected calibration error in percentage points, with both classes weighted equally."""
    probabilities = expit(log_odds)
    sample_weights = 0.5 / np.where(is_genuine, is_genuine.sum(), (~is_genuine).sum())
    bins = np.minimum(probabilities * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    return float(100 * np.abs(np.bincount(bins, sample_weights * (probabilities - is_genuine))).sum())


def get_cacd_test_mask(photos: IdentityDataset, source_mask: np.ndarray) -> np.ndarray:
    """Return the rows of `source_mask` whose person has a rank in CACD_TEST_RANKS."""
    return source_mask & [isinstance(role, RetrievalRole) and role.rank in CACD_TEST_RANKS for role in photos.roles]


def evaluate_retrieval_by_year(
    photos: IdentityDataset, embeddings: FaceEmbeddings, test_mask: np.ndarray
) -> pd.DataFrame:
    """Return each query's average precision in the gallery of each period of CACD_GALLERY_YEARS, within `test_mask`."""
    years = np.array([role.year if isinstance(role, RetrievalRole) else 0 for role in photos.roles]) * test_mask
    gallery_masks = {f"map_{first}_{last}": (first <= years) & (years <= last) for first, last in CACD_GALLERY_YEARS}
    tables = {
        name: evaluate_retrieval(embeddings, photos.person_indices, photos.ages, years == CACD_QUERY_YEAR, gallery_mask)
        for name, gallery_mask in gallery_masks.items()
    }
    return pd.DataFrame({name: table["map"] for name, table in tables.items()})


def iter_official_folds(photos: IdentityDataset, source_mask: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each fold for which the source lists pairs, with the mask of its photos that were not rejected."""
    folds = np.array([role.fold if isinstance(role, VerificationPairRole) else -1 for role in photos.roles])
    return (
        (fold, source_mask & (folds == fold))
        for fold, pair_counts in enumerate(_get_official_pair_counts(photos, source_mask))
        if sum(pair_counts)
    )


def score_official_trials(
    photos: IdentityDataset, embeddings: FaceEmbeddings, source_mask: np.ndarray, fold: int
) -> pd.DataFrame:
    """Return a trial for every pair that the source lists in `fold`.

    A pair with a missing photo scores minus infinity, so it is classified as an impostor pair.
    """
    rows_by_pair = defaultdict(list)
    for row in np.flatnonzero(source_mask):
        role = photos.roles[row]
        if isinstance(role, VerificationPairRole) and role.fold == fold:
            rows_by_pair[role.pair, role.same].append(row)
    complete_pairs = {pair: rows for pair, rows in sorted(rows_by_pair.items()) if len(rows) == 2}
    labels = [is_genuine for _, is_genuine in complete_pairs]
    scores = embeddings.score_pairs(*np.array([*complete_pairs.values()], int).reshape(-1, 2).T).tolist()
    listed_counts = Counter(dict(zip((False, True), _get_official_pair_counts(photos, source_mask)[fold], strict=True)))
    labels += (listed_counts - Counter(labels)).elements()
    scores += [-np.inf] * (len(labels) - len(scores))
    groups = [f"{fold} {index}" for index in range(len(labels))]
    return pd.DataFrame({"score": scores, "same": labels, "fold": fold, "group": groups})


def _choose_verification_threshold(scores: np.ndarray, is_genuine: np.ndarray) -> float:
    """Return the most accurate threshold, midway between two scores. A score of minus infinity never exceeds it."""
    unique_scores, score_indices = np.unique(np.append(scores, -np.inf), return_inverse=True)
    best_index = int(np.bincount(score_indices, np.append(np.where(is_genuine, -1, 1), 0)).cumsum().argmax())
    return float(unique_scores[best_index : best_index + 2].mean())


def _get_official_pair_counts(photos: IdentityDataset, source_mask: np.ndarray) -> list[tuple[int, int]]:
    """Return each fold's counts of impostor and genuine pairs, or an empty list if the source lists no pairs."""
    role = photos.roles[int(source_mask.argmax())]
    return role.listed if isinstance(role, VerificationPairRole) else []
