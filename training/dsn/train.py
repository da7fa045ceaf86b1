"""`ageline train dsn`: fits each variant's policies for each source in parallel, without opening a test shard."""

import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import cache, partial
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor, nn

from ...datasets.hardware import get_thread_count, select_device
from ...datasets.progress import track_progress
from ...datasets.summaries.reader import SummaryReader
from ...schemas.methods.dsn import DsnSettings, DsnVariantSettings
from ..loop import CheckpointStore, TrainingConfig, TrainingResult, TrainingTask, run_training_loop
from ..model_io import UntrainedModelError
from ..splits import TrainValSplit
from ..stages import StageContext, TrainedModel
from ..torch_runtime import export_weights
from . import losses
from .data import RAW_FRAME_SPACE, SummaryDataset, SummaryExample, explain_data_requirement, list_summary_splits
from .features import standardize_values
from .losses import SummaryRewards
from .metrics import SummaryEvaluator
from .model import DsnMetadata, DsnSourceMetadata, format_dsn_member_name
from .policy import SummaryPolicy, predict_frame_scores

log = logging.getLogger(__name__)

DSN_MAX_GRADIENT_NORM = 5
# The metric for each value of the setting `chosen_by`.
VALIDATION_METRICS = {"f_score": SummaryEvaluator.compute_f_score, "spearman": SummaryEvaluator.compute_spearman}
NO_VIDEOS_MESSAGE = "It needs annotated videos: a source of the kind tvsum, summe or eccv16."


class DsnTrainingModule(nn.Module):
    """A policy, with the other state that a checkpoint must restore."""

    baselines: Tensor
    """The REINFORCE baseline of each video."""
    steps: Tensor
    """The number of steps that sampled episodes. It seeds the next step's episodes."""

    def __init__(self, policy: SummaryPolicy, video_count: int) -> None:
        super().__init__()
        self.policy = policy
        self.register_buffer("baselines", torch.zeros(video_count))
        self.register_buffer("steps", torch.tensor(0))


class DsnTrainer:
    def __init__(self, videos: SummaryDataset, settings: DsnSettings, checkpoints: CheckpointStore) -> None:
        self.videos = videos
        self.settings = settings
        self._checkpoints = checkpoints
        self._get_rewards = cache(lambda row, near_frames: SummaryRewards(videos.examples[row].frames, near_frames))
        self._stop_event = threading.Event()

    def create_policy(
        self, variant: DsnVariantSettings, example: SummaryExample, member_index: int = 0
    ) -> SummaryPolicy:
        """Return an untrained policy for features as wide as those of `example`."""
        return SummaryPolicy(example.frames, variant, self._get_member_seed(member_index), self.videos.device)

    def train_ensembles(
        self, jobs: Sequence[tuple[DsnVariantSettings, list[TrainValSplit]]]
    ) -> Iterator[list[TrainingResult[DsnTrainingModule]]]:
        """Train an ensemble for each of `jobs` on a thread pool, and yield their members' results in order.

        The members use the job's splits in rotation. Closing the generator cancels the remaining training runs.
        """
        pool = ThreadPoolExecutor(get_thread_count(self.videos.device))
        try:
            futures_per_job = [
                [
                    pool.submit(self.fit, variant, member_index, split)
                    for member_index, split in enumerate(islice(cycle(splits), variant.members))
                ]
                for variant, splits in jobs
            ]
            with track_progress("Policies", sum(map(len, futures_per_job))) as advance:
                while futures_per_job:
                    results = [future.result() for future in futures_per_job.pop(0)]
                    advance(len(results))
                    yield results
        finally:
            self._stop_event.set()
            pool.shutdown(cancel_futures=True)
            self._stop_event.clear()

    def fit(
        self, variant: DsnVariantSettings, member_index: int, split: TrainValSplit
    ) -> TrainingResult[DsnTrainingModule]:
        """Train one policy, and keep the epoch with the best validation value of the metric `variant.chosen_by`."""
        val_examples = self.videos.select_examples(split.val)
        seed = self._get_member_seed(member_index)
        policy = self.create_policy(variant, val_examples[0], member_index)
        module = DsnTrainingModule(policy, len(self.videos.examples))

        def compute_validation_error() -> float:
            compute_metric = VALIDATION_METRICS[variant.chosen_by]
            metric_values = [
                compute_metric(evaluator, predict_frame_scores([policy], frames, variant.window))
                for frames, evaluator in val_examples
            ]
            return -float(np.mean(metric_values))

        parameter_groups = [{"params": list(module.parameters()), "peak": variant.learning_rate}]
        config = TrainingConfig(
            optimizer=torch.optim.Adam(parameter_groups, weight_decay=variant.weight_decay, fused=True),
            batch_size=1,
            epochs=variant.epochs,
            seed=seed,
            cache_key=(self.settings.model_dump(), variant.model_dump(), member_index),
            anneal_learning_rate=variant.annealed,
            max_gradient_norm=DSN_MAX_GRADIENT_NORM,
            early_stopping_epochs=variant.patience,
            validate_initial_weights=False,
            show_progress=False,
        )
        compute_loss = partial(self._compute_loss, module, variant, seed)
        task = TrainingTask(split.train, compute_loss, compute_validation_error, split.cache_key)
        return run_training_loop(module, task, config, self._checkpoints)

    def _compute_loss(
        self, module: DsnTrainingModule, variant: DsnVariantSettings, seed: int, row_indices: np.ndarray
    ) -> Tensor:
        """Return the sum of the variant's loss terms for the one video in `row_indices`, and update its baseline."""
        if self._stop_event.is_set():
            raise CancelledError
        row = int(row_indices[0])
        frames, evaluator = self.videos.examples[row]
        logits = module.policy(frames, variant.window).cpu()
        loss_terms = []
        if variant.has_episode_rewards:
            module.steps += 1
            uniform_draws = np.random.default_rng([seed, int(module.steps)]).random((variant.episodes, len(frames)))
            actions = uniform_draws < logits.detach().sigmoid().numpy()
            rewards = self._get_rewards(row, variant.near_frames)
            episode_rewards = torch.from_numpy(
                variant.diversity * rewards.compute_diversity(actions)
                + variant.representativeness * rewards.compute_representativeness(actions)
            ).float()
            loss_terms.append(
                losses.compute_reinforce_loss(logits, torch.from_numpy(actions), episode_rewards, module.baselines[row])
            )
            module.baselines[row] = losses.update_reward_baseline(module.baselines[row], episode_rewards)
        if variant.keyframes:
            keyframes = torch.from_numpy(evaluator.keyframes)
            loss_terms.append(variant.keyframes * losses.compute_keyframe_loss(logits, keyframes))
        if variant.has_frame_rewards:
            frame_rewards = variant.novelty * frames.novelty + variant.middle * frames.temporal_centrality
            if variant.ratings:
                frame_rewards = frame_rewards + variant.ratings * standardize_values(evaluator.importance)
            loss_terms.append(losses.compute_expected_reward_loss(logits, torch.from_numpy(frame_rewards)))
        return torch.stack(loss_terms).sum()

    def _get_member_seed(self, member_index: int) -> int:
        return 1000 * self.settings.seed + member_index


def train(context: StageContext[DsnSettings]) -> TrainedModel:
    """Train every variant for each source that has enough videos. Raise `UntrainedModelError` if none has."""
    workspace = context.workspace
    params = context.params
    shards = context.open_shards(SummaryReader)
    settings = context.settings
    videos = SummaryDataset(shards, settings, workspace.cache_directory, select_device())
    curves = context.curves
    records = videos.records
    variants = settings.get_variants()
    checkpoints = context.open_checkpoints(shards, videos)
    trainer = DsnTrainer(videos, settings, checkpoints)
    empty_test_mask = np.zeros(len(records), bool)
    sources = {}
    weights = {}
    for source in sorted(set(records["source"])):
        splits = list_summary_splits(records, source, settings.setting, params.scoring.min_groups, empty_test_mask)
        if not splits:
            log.info("dsn %s is not trained. %s", source, explain_data_requirement(settings.setting))
            continue
        ensembles = trainer.train_ensembles([(variant, splits) for variant in variants.values()])
        for (name, variant), results in zip(variants.items(), ensembles, strict=True):
            curves.log_result(f"{source}/{name}", results[0], variant.chosen_by)
            for member_index, result in enumerate(results):
                weights[format_dsn_member_name(source, name, member_index)] = export_weights(result.network.policy)
        train_val_mask = splits[0].train | splits[0].val
        sources[source] = DsnSourceMetadata(
            videos=int(train_val_mask.sum()), raw=bool((records.loc[train_val_mask, "space"] == RAW_FRAME_SPACE).all())
        )
        log.info("dsn %s: trained on %d videos on %s.", source, train_val_mask.sum(), videos.device.upper())
    if not sources:
        raise UntrainedModelError(explain_data_requirement(settings.setting) if len(records) else NO_VIDEOS_MESSAGE)
    return TrainedModel(DsnMetadata(crop=shards.index.crop, settings=settings, sources=sources), weights)
