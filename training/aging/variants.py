"""The paper's path and its baselines: selects the neighbors of each frame, then inverts the moved features."""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched

import numpy as np
from scipy.ndimage import uniform_filter1d

from ...datasets.hardware import Device
from ...datasets.progress import track_progress
from ...datasets.shards.reader import AgeLabeledReader
from ...schemas.workspace import Workspace
from ..model_io import WeightArrays
from ..torch_runtime import load_weights
from .data import FaceSequence
from .directions import (
    DirectionAccumulator,
    compute_neighbor_weights,
    find_lowest_cost_indices,
    subtract_age_group_weights,
    sum_weighted_features,
)
from .gallery import AgingGallery, FaceDescriptors, load_model_gallery
from .inversion import invert_features
from .metrics import compute_inconsistency
from .model import POLICY_WEIGHTS_KEY, AgingMetadata, AgingRequest
from .policy import CandidatePools, NeighborPolicy, NeighborSelector
from .window import FaceWindow

SMOOTHING_WINDOW_FRAMES = 9
INVERSION_FRAME_BATCH_SIZE = 64
INVERSION_PHOTO_BATCH_SIZE = 256


class NeighborVariants:
    """Computes, scores and inverts each variant's neighbor weights for one clip, in shape (frames, 2, gallery)."""

    def __init__(self, gallery: AgingGallery, clip: FaceSequence, years: float) -> None:
        self._gallery = gallery
        self._clip = clip
        self._request = clip.create_request(years).clamp_ages(gallery.age_range)
        self._pools, costs = CandidatePools.from_clip(gallery, clip, self._request)
        self._costs = np.nan_to_num(costs, posinf=0)
        self._nearest_weights = compute_neighbor_weights(self._pools.nearest_neighbors, len(gallery.photos))

    def compute_baseline_weights(self) -> dict[str, np.ndarray]:
        frozen = np.broadcast_to(self._nearest_weights[:1], self._nearest_weights.shape)
        smoothed = uniform_filter1d(self._nearest_weights, SMOOTHING_WINDOW_FRAMES, axis=0, mode="nearest").round(7)
        return {"independent": self._nearest_weights, "frozen": frozen, "smoothed": smoothed}

    def compute_policy_weights(self, policy: NeighborPolicy) -> np.ndarray:
        neighbors = NeighborSelector(self._gallery.descriptors, policy).select_neighbors(self._pools)
        return compute_neighbor_weights(neighbors, len(self._gallery.photos))

    def score_weights(self, weights: np.ndarray) -> dict[str, float]:
        """Return `inconsistency`, and `misfit`: the mean cost of `weights` minus that of the nearest neighbors."""
        directions = subtract_age_group_weights(weights) @ self._gallery.descriptors.sketches
        misfit = ((weights - self._nearest_weights) * self._costs).sum(axis=2).mean()
        return {"inconsistency": compute_inconsistency(directions), "misfit": float(misfit)}

    def invert_variants(self, weights_by_variant: dict[str, np.ndarray], frame_slice: slice) -> dict[str, np.ndarray]:
        """Return each variant's residuals for the frames `frame_slice`.

        The variants have most neighbors in common, so they pass through one `DirectionAccumulator` in sequence.
        """
        windows = np.stack([window.pixels for window in self._clip.windows[frame_slice]])
        direction_weights = np.concatenate(
            [subtract_age_group_weights(weights[frame_slice]) for weights in weights_by_variant.values()]
        )
        row_count = len(direction_weights)
        batch_starts = range(INVERSION_FRAME_BATCH_SIZE, row_count, INVERSION_FRAME_BATCH_SIZE)
        accumulator = DirectionAccumulator(self._gallery)
        years = self._request.age_gap_years
        residuals = []
        with track_progress("Inverting", row_count) as advance:
            for indices in np.split(np.arange(row_count), batch_starts):
                directions = accumulator.compute_directions(direction_weights[indices])
                residuals.append(invert_features(self._gallery, windows[indices % len(windows)], directions, years))
                advance(len(indices))
        return dict(zip(weights_by_variant, np.split(np.concatenate(residuals), len(weights_by_variant)), strict=True))


class InversionEditorFactory:
    """Creates the editors for `--exact`, which use the policy's neighbors and invert every frame."""

    def __init__(
        self, workspace: Workspace, model: AgingMetadata, weights: dict[str, WeightArrays], device: Device
    ) -> None:
        photos = AgeLabeledReader(workspace.dataset_directory, ("train",), model.settings.sources)
        self._gallery = load_model_gallery(photos, model, workspace.cache_directory, device)
        self._policy = None
        if POLICY_WEIGHTS_KEY in weights:
            policy = NeighborPolicy(self._gallery, model.settings.policy.hidden)
            self._policy = load_weights(policy, weights[POLICY_WEIGHTS_KEY])

    def create_editor(
        self, request: AgingRequest, embedding: np.ndarray
    ) -> Callable[[Sequence[FaceWindow]], np.ndarray]:
        """Return an editor for one face. Gallery photos that match its identity `embedding` are excluded."""
        gallery = self._gallery
        allowed_mask = gallery.exclude_identities(embedding[None])
        request = request.clamp_ages(gallery.age_range)
        selector = NeighborSelector(gallery.descriptors, self._policy)
        accumulator = DirectionAccumulator(gallery)

        def compute_residuals(windows: Sequence[FaceWindow]) -> np.ndarray:
            descriptors = gallery.describe_windows(windows)
            costs = gallery.compute_costs(descriptors, request, allowed_mask)
            neighbors = selector.select_neighbors(CandidatePools.from_costs(costs, descriptors, gallery.neighbor_count))
            weights = compute_neighbor_weights(neighbors, len(gallery.photos))
            directions = accumulator.compute_directions(subtract_age_group_weights(weights))
            pixels = np.stack([window.pixels for window in windows])
            return invert_features(gallery, pixels, directions, request.age_gap_years)

        return compute_residuals


def invert_photos(gallery: AgingGallery, photos: Sequence[FaceSequence], years: float) -> Iterator[np.ndarray]:
    """Yield the residual that ages each photo by `years`.

    A photo has no previous frame, so every variant except `fast` gives this result.
    """
    for batch in batched(photos, INVERSION_PHOTO_BATCH_SIZE, strict=False):
        faces = [photo.frames[0] for photo in batch]
        requests = [photo.create_request(years).clamp_ages(gallery.age_range) for photo in batch]
        descriptors = gallery.describe_faces(faces)
        embeddings = gallery.embed_crops([face.crop for face in faces])
        costs = [
            gallery.compute_costs(
                FaceDescriptors(*(values[[index]] for values in descriptors)),
                request,
                gallery.exclude_identities(embeddings[[index]]),
            )
            for index, request in enumerate(requests)
        ]
        neighbors = find_lowest_cost_indices(np.concatenate(costs), gallery.neighbor_count)
        weights = subtract_age_group_weights(compute_neighbor_weights(neighbors, len(gallery.photos)))
        windows = np.stack([photo.windows[0].pixels for photo in batch])
        age_gaps = np.array([request.age_gap_years for request in requests])
        yield from invert_features(gallery, windows, sum_weighted_features(gallery, weights), age_gaps)
