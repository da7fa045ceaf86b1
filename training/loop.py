"""The training loop of all methods, with checkpoints from which an interrupted stage resumes."""

import copy
import logging
import math
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..datasets.file_io import write_atomically
from ..datasets.hashing import hash_bytes, hash_json
from ..datasets.progress import track_progress
from ..datasets.shards.reader import EpochSampler
from ..schemas.errors import AgelineError

log = logging.getLogger(__name__)

MIN_CHECKPOINT_INTERVAL_S = 2
# The interval grows so that saving checkpoints takes at most this fraction of the training time.
MAX_CHECKPOINT_TIME_FRACTION = 0.02
WARMUP_FRACTION = 0.15


class CheckpointStore:
    """Holds at most one checkpoint file per training run, by name. If `directory` is None, no save is ever due."""

    def __init__(self, directory: Path | None = None) -> None:
        self._directory = directory
        self._interval_s = MIN_CHECKPOINT_INTERVAL_S
        self._next_save_time = 0.0
        self._has_logged_resume = False

    def load(self, name: str) -> dict[str, Any] | None:
        """Return the state saved as `name`, or None if it is missing or damaged. Restart the save interval."""
        self._next_save_time = time.monotonic() + self._interval_s
        try:
            state = self._directory and torch.load(self._directory / name, "cpu", weights_only=True)
        except OSError, RuntimeError, EOFError, pickle.UnpicklingError:
            return None
        if state and not self._has_logged_resume:
            log.info("Resuming from the checkpoints of a run that did not finish.")
            self._has_logged_resume = True
        return state

    def is_save_due(self) -> bool:
        return bool(self._directory) and time.monotonic() >= self._next_save_time

    def has_checkpoint(self, name: str) -> bool:
        return bool(self._directory and (self._directory / name).is_file())

    def save(self, name: str, state: dict[str, Any]) -> None:
        """Write `state` as `name`, and schedule the next save according to the time that this one took."""
        assert self._directory
        start_time = time.monotonic()
        with write_atomically(self._directory / name) as temporary_path, temporary_path.open("wb") as file:
            torch.save(state, file)
        duration_s = time.monotonic() - start_time
        self._interval_s = max(MIN_CHECKPOINT_INTERVAL_S, duration_s / MAX_CHECKPOINT_TIME_FRACTION)
        self._next_save_time = time.monotonic() + self._interval_s


@dataclass(frozen=True)
class TrainingTask:
    """The data and the objective of a training run."""

    train_mask: np.ndarray
    """A mask of the rows to train on."""
    compute_loss: Callable[[np.ndarray], torch.Tensor]
    """Returns the loss of a batch of row indices."""
    compute_validation_error: Callable[[], float]
    cache_key: Any
    """Whatever, besides `train_mask` and the config, distinguishes this task from others on the same shards."""


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The optimizer and the schedule of a training run."""

    optimizer: torch.optim.Optimizer
    """Each parameter group must have the key `peak`, its maximum learning rate."""
    batch_size: int
    epochs: int
    seed: int
    cache_key: Any
    """Identifies the settings and the initial weights."""
    anneal_learning_rate: bool = True
    max_gradient_norm: float | None = None
    early_stopping_epochs: int | None = None
    """Training stops after this many epochs without a new lowest validation error."""
    validate_initial_weights: bool = True
    show_progress: bool = True


@dataclass(frozen=True)
class TrainingResult[N: torch.nn.Module]:
    """A trained network and its learning curves."""

    network: N
    validation_errors: list[float]
    """The error after each epoch. Index 0 is that of the initial weights, which fine-tuning may fail to improve on."""
    losses: list[float]
    """The mean training loss of each epoch. Index 0 is epoch 1."""

    @property
    def best_epoch(self) -> int:
        return int(np.argmin(self.validation_errors))


def run_training_loop[N: torch.nn.Module](
    network: N, task: TrainingTask, config: TrainingConfig, checkpoints: CheckpointStore
) -> TrainingResult[N]:
    """Train `network` in place, and restore the weights of the epoch with the lowest validation error.

    The result does not depend on how often the run was interrupted and resumed from `checkpoints`.
    """
    rows = np.flatnonzero(task.train_mask)
    batch_size = config.batch_size
    optimizer = config.optimizer
    steps_per_epoch = math.ceil(len(rows) / batch_size)
    step_count = config.epochs * steps_per_epoch
    checkpoint_name = hash_json(config.cache_key, task.cache_key, hash_bytes(rows.tobytes()))[:32]
    state: dict[str, Any] = {"step": 0, "errors": [], "losses": [], "loss": 0.0}

    def validate_network() -> None:
        network.eval()
        error = task.compute_validation_error() if state["step"] or config.validate_initial_weights else math.inf
        state["errors"].append(float(np.nan_to_num(error, nan=math.inf)))
        epochs_since_best = len(state["errors"]) - 1 - np.argmin(state["errors"])
        if epochs_since_best == 0:
            state["best"] = copy.deepcopy(network.state_dict())
        elif epochs_since_best == config.early_stopping_epochs:
            state["step"] = step_count

    torch.manual_seed(config.seed)
    if saved_state := checkpoints.load(checkpoint_name):
        state = saved_state
        if state["step"] < step_count:
            network.load_state_dict(state.pop("network"))
            optimizer.load_state_dict(state.pop("optimiser"))
            torch.set_rng_state(state.pop("random"))  # All random numbers are drawn on the CPU.
    else:
        validate_network()
    shuffled_rows = None
    with (
        track_progress("Training", step_count - state["step"], config.show_progress) as advance,
        use_deterministic_cudnn(),
    ):
        while state["step"] < step_count:
            epoch, batch_index = divmod(state["step"], steps_per_epoch)
            if shuffled_rows is None or batch_index == 0:
                shuffled_rows = rows[list(EpochSampler(len(rows), config.seed, epoch))]
                network.train()
            learning_rate_factor = 1
            if config.anneal_learning_rate:
                learning_rate_factor = _compute_learning_rate_factor(state["step"] / step_count, 1 / step_count)
            for parameter_group in optimizer.param_groups:
                parameter_group["lr"] = parameter_group["peak"] * learning_rate_factor
            optimizer.zero_grad()
            loss = task.compute_loss(shuffled_rows[batch_index * batch_size : (batch_index + 1) * batch_size])
            loss.backward()
            if config.max_gradient_norm:
                torch.nn.utils.clip_grad_norm_(network.parameters(), config.max_gradient_norm)
            optimizer.step()
            state["step"] += 1
            state["loss"] += loss.item() / steps_per_epoch
            if not math.isfinite(state["loss"]):
                raise AgelineError(
                    f"Training diverged in epoch {epoch + 1}: the loss is {state['loss']}. Lower the learning rate."
                )
            if batch_index + 1 == steps_per_epoch:
                state["losses"].append(state["loss"])
                state["loss"] = 0.0
                validate_network()
            if state["step"] == step_count and checkpoints.has_checkpoint(checkpoint_name):
                checkpoints.save(checkpoint_name, state)
            elif checkpoints.is_save_due():
                resume_state = {
                    "network": network.state_dict(),
                    "optimiser": optimizer.state_dict(),
                    "random": torch.get_rng_state(),
                }
                checkpoints.save(checkpoint_name, state | resume_state)
            advance(1)
    optimizer.zero_grad()
    network.load_state_dict(state["best"])
    return TrainingResult(network.eval(), state["errors"], state["losses"])


def create_batch_rng() -> np.random.Generator:
    """Return a NumPy generator for one batch. It is seeded from PyTorch's, the only one that a checkpoint saves."""
    return np.random.default_rng(int(torch.randint(2**62, ())))


def use_deterministic_cudnn() -> Any:
    """Return a context manager that restricts cuDNN to deterministic algorithms."""
    return torch.backends.cudnn.flags(enabled=True, deterministic=True)


def _compute_learning_rate_factor(progress: float, step_fraction: float) -> float:
    """Return a linear warmup times a cosine decay. Both arguments are fractions of the total step count."""
    return min(1, (progress + step_fraction) / WARMUP_FRACTION) * (1 + math.cos(math.pi * progress)) / 2
