import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import spearmanr

from ageline.datasets.summaries.annotation import Annotation
from ageline.training.dsn.metrics import SummaryEvaluator
from support.files import collect_test_source
from support.paths import REAL_DATA_DIRECTORY, needs_real_data

USER_SUMMARIES = np.array([[1, 1, 0, 0, 0, 0, 0, 0], [0, 1, 1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0, 0]], np.uint8)


def create_evaluator(annotator_scores, f_score_by="mean", rated=False):
    annotation = Annotation(scores=annotator_scores, rated=rated, f_score_by=f_score_by, picks=np.arange(0, 8, 2))
    return SummaryEvaluator(annotation, 0.25, lambda: np.arange(5))


@needs_real_data
def test_f_scores_match_reference_evaluator_on_64_videos(workspace):
    tvsum = collect_test_source(workspace, "tvsum", REAL_DATA_DIRECTORY / "tvsum")
    summe = collect_test_source(workspace, "eccv16", REAL_DATA_DIRECTORY / "summe14.h5", f_score_by="max")
    videos = {("tvsum", f"video_{index}"): video for index, video in enumerate(tvsum.annotated_videos, 1)}
    videos |= {("summe", video.origin): video for video in summe.annotated_videos}
    references = {
        source: json.loads((REAL_DATA_DIRECTORY / f"summary-oracle/{source}.json").read_text())
        for source in ("tvsum", "summe")
    }
    assert len(videos) == sum(map(len, references.values())) == 64
    for (source, key), video in videos.items():
        annotation = video.label.annotation
        reference = references[source][key]
        evaluator = SummaryEvaluator(replace(annotation, picks=np.arange(0, annotation.frame_count, 15)), 0.15, None)
        assert evaluator.compute_f_score(np.array(reference["scores"])) == pytest.approx(reference["f_score"], abs=0.01)


def test_f_score_aggregates_by_mean_or_maximum():
    scores = np.array([0.9, 0.1, 0.2, 0.3])
    assert create_evaluator(USER_SUMMARIES, "max").compute_f_score(scores) == 100
    assert create_evaluator(USER_SUMMARIES, "mean").compute_f_score(scores) == pytest.approx((100 + 40 + 0) / 3)
    assert create_evaluator(USER_SUMMARIES[:2]).compute_human_metrics()["f_score"] == pytest.approx(40)


def test_correlations_are_averaged_over_annotators():
    ratings = np.array([[1, 2, 3, 4], [1, 2, 3, 4], [5, 1, 1, 1], [3, 3, 3, 3]], np.uint8)
    evaluator = create_evaluator(ratings.repeat(2, axis=1), rated=True)
    scores = np.array([0.1, 0.2, 0.3, 0.4])
    metrics = evaluator.compute_metrics(scores)
    assert metrics["kendall"] == pytest.approx((1 + 1 - 3 / 18**0.5) / 3)
    assert metrics["spearman"] == pytest.approx(np.mean([spearmanr(scores, row).statistic for row in ratings[:3]]))
    assert evaluator.compute_metrics(ratings.mean(axis=0) / 9)["xcorr"] == pytest.approx(100)
    assert evaluator.compute_human_metrics()["kendall"] == pytest.approx((1 - 2 * 3 / 18**0.5) / 3)
    assert [evaluator.compute_metrics(np.ones(4))[name] for name in ("kendall", "spearman")] == [0, 0]


def test_fingerprint_depends_on_labels_and_aggregation():
    evaluators = [
        create_evaluator(USER_SUMMARIES),
        create_evaluator(USER_SUMMARIES[:2]),
        create_evaluator(USER_SUMMARIES, "max"),
        create_evaluator(USER_SUMMARIES.copy()),
    ]
    assert len({evaluator.compute_fingerprint() for evaluator in evaluators}) == 3
