"""`ageline study aging`: scores inversion of whole clips, the paper's reward, and other feature networks."""

from typing import Any

from ...schemas.methods.aging import AgingSettings
from ..loop import CheckpointStore
from ..stages import StageContext
from .evaluate import AgingEvaluationContext, load_aging_evaluation_context, select_evaluation_photos
from .gallery import create_aging_gallery
from .metrics import AgingMetricAccumulator, SequenceScorer
from .variants import NeighborVariants, invert_photos

NETWORK_STUDY_GALLERY_SIZE = 2000
NETWORK_STUDY_PHOTO_COUNT = 24


def study(context: StageContext[AgingSettings]) -> dict[str, Any]:
    evaluation = load_aging_evaluation_context(context)
    if not evaluation:
        return {}
    seed = context.params.scoring.seed
    checkpoints = context.open_checkpoints(evaluation.photos, evaluation.gallery)
    results = {
        "whole_clips": _evaluate_whole_clips(evaluation, checkpoints, seed),
        "paper_reward": _evaluate_paper_reward(evaluation, checkpoints, seed),
        "networks": _compare_feature_networks(evaluation, context.settings, seed),
    }
    return {name: metrics for name, metrics in results.items() if metrics}


def _evaluate_whole_clips(
    evaluation: AgingEvaluationContext, checkpoints: CheckpointStore, seed: int
) -> dict[str, Any]:
    accumulator = AgingMetricAccumulator(seed)
    years = evaluation.settings.years
    for clip, policy in evaluation.iter_clips_with_policies(checkpoints):
        variants = NeighborVariants(evaluation.gallery, clip, years)
        scorer = SequenceScorer(evaluation.evaluator, clip, years)
        weights = {"independent": variants.compute_baseline_weights()["independent"]}
        if policy:
            weights["policy"] = variants.compute_policy_weights(policy)
        residuals = variants.invert_variants(weights, slice(None))
        scores = {
            name: variants.score_weights(weights[name]) | scorer.score_residuals(residuals[name]) for name in weights
        }
        residuals["fast"] = evaluation.predict_fast_residuals(clip)
        scores["fast"] = scorer.score_residuals(residuals["fast"])
        accumulator.add_scores(clip, scores, scorer.compute_flicker_gains(residuals))
    return accumulator.count_samples() | accumulator.aggregate_variants()


def _evaluate_paper_reward(
    evaluation: AgingEvaluationContext, checkpoints: CheckpointStore, seed: int
) -> dict[str, Any]:
    accumulator = AgingMetricAccumulator(seed)
    for clip, policy in evaluation.iter_clips_with_policies(checkpoints, fit_weight=0):
        if policy:
            variants = NeighborVariants(evaluation.gallery, clip, evaluation.settings.years)
            weights = variants.compute_baseline_weights() | {"policy": variants.compute_policy_weights(policy)}
            scores = {name: variants.score_weights(weights[name]) for name in ("independent", "frozen", "policy")}
            accumulator.add_scores(clip, scores)
    return accumulator.count_samples() | accumulator.aggregate_variants()


def _compare_feature_networks(evaluation: AgingEvaluationContext, settings: AgingSettings, seed: int) -> dict[str, Any]:
    """Score inversion with the model's network and each of `settings.rivals`, all at the same step length.

    It uses validation photos, because this comparison selects the default network.
    """
    model_gallery = evaluation.gallery
    synthesis = model_gallery.settings
    years = evaluation.settings.years
    accumulator = AgingMetricAccumulator(seed)
    photos = select_evaluation_photos(evaluation.photos, "val", evaluation.settings, model_gallery.network.input_px)
    photos = photos[:NETWORK_STUDY_PHOTO_COUNT]
    scorers = [SequenceScorer(evaluation.evaluator, photo, years) for photo in photos]
    for network_name, layers in ({synthesis.network: synthesis.layers} | settings.rivals).items():
        if evaluation.evaluator.uses_architecture(network_name):
            continue
        overrides = {"network": network_name, "layers": layers, "gallery_photos": NETWORK_STUDY_GALLERY_SIZE}
        gallery = create_aging_gallery(
            evaluation.photos,
            synthesis.model_copy(update=overrides),
            evaluation.model.faces,
            model_gallery.cache_directory,
            model_gallery.device,
        )
        for photo, scorer, residual in zip(photos, scorers, invert_photos(gallery, photos, years), strict=True):
            accumulator.add_scores(photo, {network_name.replace(".", "_"): scorer.score_residuals(residual[None])})
    return accumulator.count_samples() | accumulator.aggregate_variants()
