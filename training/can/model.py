"""The trained model of one variant, which maps face inputs to comparison scores without PyTorch.

The field names of the dataclasses are keys in `weights.safetensors`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh, solve
from scipy.optimize import minimize
from scipy.special import expit

from ...schemas.methods.can import CanSettings
from ..backbone import FaceModelMetadata
from ..features import l2_normalize
from ..model_io import WeightArrays

RIDGE_PENALTY = 0.5  # Relative to the mean squared norm of the centered features.
CALIBRATOR_L2_PENALTY = 1e-6
MIN_COSINE_SLOPE = 0.5  # In log odds per unit of cosine.
ADULT_LOG_AGE = 3  # The origin of the calibrator's mean-age term, on the scale of `to_log_age`.
ENCODING_BATCH_SIZE = 4096


class CanMetadata(FaceModelMetadata):
    """The content of `model.json`. The weights beside it have a `CanModel` for each variant."""

    settings: CanSettings
    people: int
    """The number of people in the training and validation rows."""


@dataclass(frozen=True)
class PcaLdaProjection:
    """The identity readout: PCA, within-person whitening, and optionally LDA. It returns unit vectors."""

    mean: np.ndarray
    matrix: np.ndarray

    @classmethod
    def fit(
        cls,
        features: np.ndarray,
        person_indices: np.ndarray,
        pca_dimensions: int,
        lda_dimensions: int | None,
        shrinkage: float,
        power: float,
    ) -> PcaLdaProjection:
        """Fit the projection. Each direction is divided by (relative within-person variance + shrinkage) ** power."""
        mean = features.mean(axis=0)
        _, class_indices, class_sizes = np.unique(person_indices, return_inverse=True, return_counts=True)
        pca_basis = _compute_principal_axes(features - mean, pca_dimensions)
        reduced = (features - mean) @ pca_basis
        class_means = np.zeros((len(class_sizes), pca_basis.shape[1]), np.float32)
        np.add.at(class_means, class_indices, reduced / class_sizes[class_indices, None])
        residuals = reduced - class_means[class_indices]
        variances, axes = eigh(residuals.T @ residuals, driver="evd")
        whitening = axes / (variances.clip(0) / max(variances.mean(), 1e-12) + shrinkage) ** power
        if lda_dimensions:
            weighted_means = np.sqrt(class_sizes[:, None], dtype=np.float32) * class_means @ whitening
            axis_count = max(1, min(lda_dimensions, len(class_sizes) - 1))
            whitening = whitening @ _compute_principal_axes(weighted_means, axis_count)
        return cls(mean, (pca_basis @ whitening).astype(np.float32))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return l2_normalize((features - self.mean) @ self.matrix)


@dataclass(frozen=True)
class AgeRegressor:
    """The age readout: a ridge regression on log ages."""

    weights: np.ndarray
    offset: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, ages: np.ndarray) -> AgeRegressor:
        """Fit the regression to `ages` in years."""
        mean = features.mean(axis=0)
        log_ages = to_log_age(ages).astype(np.float32)
        centered = features - mean
        gram = centered.T @ centered
        gram[np.diag_indices_from(gram)] += RIDGE_PENALTY * gram.trace() / len(features) + 1e-9
        weights = solve(gram, centered.T @ (log_ages - log_ages.mean()), assume_a="pos")
        return cls(weights, np.array([log_ages.mean() - mean @ weights]))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Return log ages, which `from_log_age` converts to years."""
        return features @ self.weights + self.offset


@dataclass(frozen=True)
class ScoreCalibrator:
    """Maps the cosine and the estimated log ages of two faces to the log odds that they show the same person.

    The meaning of a cosine depends on the ages: two children of equal age are similar, and one person at 3 and at 30
    is not. The model is a logistic regression, linear in the cosine and quadratic in the gap and mean of the log ages.
    """

    weights: np.ndarray
    limits: np.ndarray
    """The lower and upper bound to which log ages are clipped, so that the regression does not extrapolate."""

    @classmethod
    def fit(
        cls,
        cosines: np.ndarray,
        first_log_ages: np.ndarray,
        second_log_ages: np.ndarray,
        is_genuine: np.ndarray,
        age_aware: bool,
    ) -> ScoreCalibrator:
        """Fit the regression with equal total weight for genuine and impostor pairs, that is, for even prior odds."""
        if age_aware:
            limits = np.percentile([first_log_ages, second_log_ages], (1, 99))
        else:
            limits = np.array([ADULT_LOG_AGE, ADULT_LOG_AGE], float)
        offset_terms, slope_terms = _compute_calibration_terms(first_log_ages, second_log_ages, limits)
        design = np.column_stack([*np.broadcast_arrays(*offset_terms), *(cosines * term for term in slope_terms)])
        sample_weights = 0.5 / np.where(is_genuine, is_genuine.sum(), (~is_genuine).sum())
        signs = np.where(is_genuine, 1, -1)

        def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
            margins = signs * (design @ weights)
            gradient = 2 * CALIBRATOR_L2_PENALTY * weights - (sample_weights * signs * expit(-margins)) @ design
            return sample_weights @ np.logaddexp(0, -margins) + CALIBRATOR_L2_PENALTY * weights @ weights, gradient

        def compute_hessian(weights: np.ndarray) -> np.ndarray:
            p = expit(design @ weights)
            penalty_hessian = 2 * CALIBRATOR_L2_PENALTY * np.eye(len(weights))
            return (design.T * (sample_weights * p * (1 - p))) @ design + penalty_hessian

        initial_weights = np.zeros(design.shape[1])
        result = minimize(
            compute_loss_and_gradient, initial_weights, method="trust-exact", jac=True, hess=compute_hessian, tol=1e-7
        )
        return cls(result.x, limits)

    def compute_log_odds(
        self, cosines: np.ndarray, first_log_ages: np.ndarray, second_log_ages: np.ndarray
    ) -> np.ndarray:
        """Return the log odds of each pair. They rise with the cosine, at a slope of at least MIN_COSINE_SLOPE."""
        offset_terms, slope_terms = _compute_calibration_terms(first_log_ages, second_log_ages, self.limits)
        weights = iter(self.weights.tolist())
        offset = sum(term * next(weights) for term in offset_terms)
        slope = sum(term * next(weights) for term in slope_terms)
        return offset + np.maximum(slope, MIN_COSINE_SLOPE) * cosines


@dataclass(frozen=True)
class CoupledEncoders:
    """The younger and the older encoder. A photo's age is unknown, so its code is the mean of their two outputs."""

    mean: np.ndarray
    weights: np.ndarray
    biases: np.ndarray
    identity_width: np.ndarray
    """The number of leading units that form the identity code. The remaining units form the age code."""

    def encode_identity(self, inputs: np.ndarray) -> np.ndarray:
        return self._encode_units(inputs, slice(self.identity_width.item()))

    def encode_age(self, inputs: np.ndarray) -> np.ndarray:
        return self._encode_units(inputs, slice(self.identity_width.item(), None))

    def _encode_units(self, inputs: np.ndarray, units: slice) -> np.ndarray:
        weights = np.ascontiguousarray(self.weights[..., units])
        batches = np.array_split(inputs, 1 + len(inputs) // ENCODING_BATCH_SIZE)
        return np.concatenate(
            [expit((batch - self.mean) @ weights + self.biases[..., units]).mean(axis=0) for batch in batches]
        )


class FaceEmbeddings(NamedTuple):
    """Unit vectors of faces, compared by row index. A score is log odds with a `calibrator`, and otherwise a cosine."""

    vectors: np.ndarray
    log_ages: np.ndarray = np.empty(0)
    calibrator: ScoreCalibrator | None = None

    def compute_score_matrix(self, probe_rows: np.ndarray, gallery_rows: np.ndarray) -> np.ndarray:
        """Return the score of each of `probe_rows` against each of `gallery_rows`."""
        cosines = self.vectors[probe_rows] @ self.vectors[gallery_rows].T
        return self._calibrate_cosines(cosines, probe_rows[:, None], gallery_rows)

    def score_pairs(self, first_rows: np.ndarray, second_rows: np.ndarray) -> np.ndarray:
        """Return the score of `first_rows[i]` against `second_rows[i]`, for each i."""
        cosines = np.einsum("nd,nd->n", self.vectors[first_rows], self.vectors[second_rows])
        return self._calibrate_cosines(cosines, first_rows, second_rows)

    def _calibrate_cosines(self, cosines: np.ndarray, first_rows: np.ndarray, second_rows: np.ndarray) -> np.ndarray:
        if not self.calibrator:
            return cosines
        return self.calibrator.compute_log_odds(cosines, self.log_ages[first_rows], self.log_ages[second_rows])


@dataclass(frozen=True)
class CanModel:
    """The encoders, the two readouts and the calibrator of one variant."""

    codes: CoupledEncoders
    projection: PcaLdaProjection
    age_reader: AgeRegressor
    judge: ScoreCalibrator | None = None

    def __call__(self, inputs: np.ndarray) -> FaceEmbeddings:
        vectors = self.projection(self.codes.encode_identity(inputs))
        log_ages = self.age_reader(self.codes.encode_age(inputs))
        return FaceEmbeddings(vectors, log_ages, self.judge)

    def to_arrays(self) -> WeightArrays:
        """Return every array of the model, under the key `<component>.<field>`."""
        return {
            f"{component_name}.{field_name}": np.ascontiguousarray(array)
            for component_name, component in vars(self).items()
            if component
            for field_name, array in vars(component).items()
        }

    @classmethod
    def from_arrays(cls, arrays: WeightArrays) -> CanModel:
        """Rebuild a model from the result of `to_arrays`."""

        def select_fields(component: str) -> WeightArrays:
            return {key.partition(".")[2]: array for key, array in arrays.items() if key.startswith(f"{component}.")}

        return cls(
            CoupledEncoders(**select_fields("codes")),
            PcaLdaProjection(**select_fields("projection")),
            AgeRegressor(**select_fields("age_reader")),
            ScoreCalibrator(**select_fields("judge")),
        )


def to_log_age(ages: np.ndarray) -> np.ndarray:
    """Convert years to a logarithmic scale, on which a face changes at about a constant rate."""
    return np.log(ages + 3)


def from_log_age(log_ages: np.ndarray) -> np.ndarray:
    """Invert `to_log_age`, and clip the result to 0 to 145 years."""
    return (np.exp(log_ages.clip(max=5)) - 3).clip(0)


def _compute_principal_axes(matrix: np.ndarray, axis_count: int) -> np.ndarray:
    """Return up to `axis_count` principal axes as columns, computed from the smaller of the two Gram matrices."""
    if axis_count >= matrix.shape[1]:
        return np.eye(matrix.shape[1], dtype=np.float32)
    is_wide = len(matrix) < matrix.shape[1]
    variances, axes = eigh(matrix @ matrix.T if is_wide else matrix.T @ matrix, driver="evd")
    axes = axes[:, variances >= 1e-6 * variances[-1]][:, -axis_count:]
    return l2_normalize(axes.T @ matrix).T if is_wide else axes


def _compute_calibration_terms(
    first_log_ages: np.ndarray, second_log_ages: np.ndarray, limits: np.ndarray
) -> tuple[list, list]:
    """Return the polynomial terms of the calibrator's offset, and those of its slope in the cosine."""
    first = first_log_ages.clip(*limits.tolist())
    second = second_log_ages.clip(*limits.tolist())
    gap = np.abs(first - second)
    mean = (first + second) / 2 - ADULT_LOG_AGE
    return [1, gap, mean, gap * gap, gap * mean, mean * mean], [1, gap, mean]
