import itertools

import numpy as np
import pytest
import torch

from ageline.schemas.errors import AgelineError
from ageline.schemas.methods.shared_settings import NetworkTrainingSettings
from ageline.training import loop
from ageline.training.backbone import apply_head
from ageline.training.loop import CheckpointStore, TrainingTask
from ageline.training.network import FeatureInputs, fit_age_network
from ageline.training.torch_runtime import export_weights

FEATURES = np.random.default_rng(0).normal(size=(64, 2, 6)).astype(np.float16)
INPUTS = FeatureInputs(FEATURES, "cpu")
TRAIN_MASK = np.ones(64, bool)
TARGETS = torch.tensor(FEATURES[:, 0, 0]).float()


def compute_mae(network):
    return float((INPUTS.run_network(network, TRAIN_MASK)[:, 0, 0] - TARGETS).abs().mean())


def train_network(checkpoint_directory=None, interrupt_step=None, **overrides):
    """Return the training result and the number of steps run. Raise `KeyboardInterrupt` at `interrupt_step`."""
    settings = NetworkTrainingSettings(**{"hidden": 8, "epochs": 3, "learning_rate": 0.01} | overrides)
    step_counter = itertools.count()
    network = INPUTS.create_network(TRAIN_MASK, 1, settings)

    def compute_loss(row_indices):
        if next(step_counter) == interrupt_step:
            raise KeyboardInterrupt
        return (network(INPUTS.augment_batch(row_indices))[1][:, 0] - TARGETS[row_indices]).square().mean()

    task = TrainingTask(TRAIN_MASK, compute_loss, lambda: compute_mae(network), "task")
    return fit_age_network(network, task, settings, CheckpointStore(checkpoint_directory)), next(step_counter)


def are_results_equal(first, second):
    return (
        first.validation_errors == second.validation_errors
        and first.losses == second.losses
        and torch.equal(first.network.w1, second.network.w1)
    )


@pytest.fixture
def zero_checkpoint_interval(monkeypatch):
    monkeypatch.setattr(loop, "MIN_CHECKPOINT_INTERVAL_S", 0)
    monkeypatch.setattr(loop, "MAX_CHECKPOINT_TIME_FRACTION", 1e12)


@pytest.mark.usefixtures("zero_checkpoint_interval")
@pytest.mark.parametrize(("interrupt_step", "optimizer"), [(1, "adamw"), (16, "adamw"), (23, "sgd"), (47, "adamw")])
def test_interrupted_fit_resumes_to_identical_result(tmp_path, interrupt_step, optimizer):
    expected_result, total_step_count = train_network(optimiser=optimizer)
    with pytest.raises(KeyboardInterrupt):
        train_network(tmp_path, interrupt_step, optimiser=optimizer)
    for expected_step_count in (total_step_count - interrupt_step, 0):
        resumed_result, step_count = train_network(tmp_path, optimiser=optimizer)
        assert are_results_equal(resumed_result, expected_result)
        assert step_count == expected_step_count


@pytest.mark.usefixtures("zero_checkpoint_interval")
def test_damaged_or_mismatched_checkpoint_is_ignored(tmp_path):
    expected_result, total_step_count = train_network(tmp_path)
    (checkpoint_path,) = tmp_path.iterdir()
    assert train_network(tmp_path, dropout=0.1)[1] == total_step_count
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:300])
    assert are_results_equal(train_network(tmp_path)[0], expected_result)


def test_seed_changes_result_and_best_epoch_is_kept():
    result, _ = train_network(learning_rate=0.3, epochs=8)
    assert compute_mae(result.network) == min(result.validation_errors)
    assert not are_results_equal(train_network()[0], train_network(seed=1)[0])


def test_divergence_is_reported():
    with pytest.raises(AgelineError, match="diverged"):
        train_network(optimiser="sgd", learning_rate=1e6)


@pytest.mark.parametrize("hidden_size", [0, 8])
def test_numpy_inference_matches_pytorch(hidden_size):
    network = train_network(hidden=hidden_size)[0].network
    numpy_outputs = apply_head(FEATURES, export_weights(network))[1]
    assert numpy_outputs == pytest.approx(INPUTS.run_network(network, TRAIN_MASK).numpy(), abs=1e-5)
