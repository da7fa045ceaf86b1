import numpy as np
import pytest
import torch
from torch import tensor
from torch.nn import functional as F

from ageline.training.dldl.losses import AGE_BIN_COUNT, compute_dldl_loss, create_target_distributions
from ageline.training.dldl.model import calibrate_tail_mass, compute_age_interval, compute_median_age

AGES = torch.arange(AGE_BIN_COUNT).float()


def test_target_is_gaussian_truncated_at_five_years():
    gaussian = torch.exp(-((AGES - 30) ** 2) / 18) * ((AGES - 30).abs() <= 5)
    target = create_target_distributions(tensor([30.0]), tensor([30.0]), "gaussian", 3, 5)[0]
    assert torch.allclose(target, gaussian / gaussian.sum())


@pytest.mark.parametrize("shape", ["gaussian", "triangle"])
def test_untruncated_targets_have_requested_width(shape):
    (target,) = create_target_distributions(tensor([50.0]), tensor([50.0]), shape, 4, None)
    assert float((target @ (AGES - 50) ** 2).sqrt()) == pytest.approx(4, abs=0.05)
    assert (target[50] - target[51] == pytest.approx(target[57] - target[58])) == (shape == "triangle")
    assert create_target_distributions(tensor([50.0]), tensor([50.0]), shape, 0, None)[0, 50] == 1


@pytest.mark.parametrize("shape", ["gaussian", "triangle"])
@pytest.mark.parametrize("sigma_years", [0, 0.5, 2, 50])
def test_target_distribution_peaks_within_label(shape, sigma_years):
    age_min = tensor([0, 2.5, 120, 10, 60, 33.3])
    age_max = tensor([0, 2.5, 120, 14, 120, 33.3])
    targets = create_target_distributions(age_min, age_max, shape, sigma_years, 5)
    assert torch.allclose(targets.sum(dim=1), torch.ones(6))
    assert ((age_min - 0.5 <= targets.argmax(dim=1)) & (targets.argmax(dim=1) <= age_max + 0.5)).all()
    assert len(set(targets[3, 10:15].tolist())) == 1


def test_loss_gradient_matches_kl_divergence():
    logits = torch.randn(1, AGE_BIN_COUNT, generator=torch.manual_seed(0), requires_grad=True)
    age = tensor([30.0])
    target = create_target_distributions(age, age, "gaussian", 2, 5)
    compute_dldl_loss(logits, target, age, age, 0).backward()
    assert torch.allclose(logits.grad, logits.softmax(dim=1) - target, atol=1e-6)


def test_wide_range_accepts_any_age_within_it():
    age_min = tensor([60.0])
    age_max = tensor([120.0])
    target = create_target_distributions(age_min, age_max, "gaussian", 2, 5)
    losses = [
        float(compute_dldl_loss(30.0 * F.one_hot(tensor([age]), AGE_BIN_COUNT), target, age_min, age_max, 0.2))
        for age in (65, 110, 40)
    ]
    assert losses[:2] == pytest.approx([0, 0], abs=1e-3)
    assert losses[2] > 10


def test_estimate_is_median():
    distributions = np.zeros((2, AGE_BIN_COUNT))
    distributions[0, 30] = 1
    distributions[1, [20, 21, 90]] = [0.35, 0.35, 0.3]
    assert compute_median_age(distributions).tolist() == [30, 21]


@pytest.mark.parametrize("sigma_years", [2, 12])
def test_intervals_reach_coverage_at_any_confidence(sigma_years):
    torch.manual_seed(0)
    means = 40 + 30 * torch.rand(6000)
    ages = (means + 5 * torch.randn(6000)).round().numpy()
    distributions = create_target_distributions(means, means, "gaussian", sigma_years, None).numpy()
    tail_mass = calibrate_tail_mass(distributions[:3000], ages[:3000], ages[:3000], 0.9)
    age_low, age_high = compute_age_interval(distributions[3000:], tail_mass)
    assert ((age_low <= ages[3000:]) & (ages[3000:] <= age_high)).mean() == pytest.approx(0.9, abs=0.025)


def test_too_few_labels_give_full_interval():
    ages = tensor([30.0] * 3)
    distributions = create_target_distributions(ages, ages, "gaussian", 2, 5).numpy()
    tail_mass = calibrate_tail_mass(distributions, ages.numpy(), ages.numpy(), 0.9)
    age_low, age_high = compute_age_interval(distributions, tail_mass)
    assert (age_low[0], age_high[0]) == (0, 120)
