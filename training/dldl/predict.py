"""Estimates the ages in photos and videos with a workspace's trained model. This is a public interface."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...datasets.faces.backend import Face, load_backend
from ...datasets.faces.crop import FaceCrop, crop_face
from ...datasets.file_io import FileSlice
from ...datasets.file_types import is_video
from ...datasets.hardware import Device, select_device
from ...datasets.image import ImageSource
from ...datasets.process_settings import disable_telemetry
from ...schemas.reasons import Reason, Rejected
from ...schemas.record import Hint
from ...schemas.workspace import Workspace
from ..backbone import apply_head
from ..inference import IdentityClusterer, UserPhotoLoader, read_file_size
from ..model_io import load_model
from .model import DldlMetadata, average_distributions, compute_age_interval, compute_median_age

if TYPE_CHECKING:
    from ..network import AgeNetwork

PREDICTION_INTERVAL_S = 0.5  # Of a video, the first frame in each interval of this length is used.


@dataclass(frozen=True)
class Estimate:
    """The estimated age of one face in a photo, or of one person in a video."""

    age: float | None
    """The median of the predicted distribution, in whole years. It is None if `reason` is set."""
    age_low: float | None
    """The lower bound of the interval that is calibrated to `dldl.coverage`, in years. It is None if `age` is."""
    age_high: float | None
    """The upper bound of that interval, in years. It is None if `age` is."""
    box_xyxy: list[int]
    """The face's left, top, right and bottom edge, in pixels. For a video, they are from the person's first frame."""
    times_s: list[float] = field(default_factory=list)
    """The timestamps, in seconds, of the sampled frames that show the person. It is empty for a photo."""
    reason: str | None = None
    """The reject reason, such as `too_small`, if the face fails the `clean` rules (for a video, in every frame)."""


@dataclass
class _PersonObservations:
    first_face: Face
    times_s: list[float] = field(default_factory=list)
    distribution_sum: np.ndarray | None = None
    """The sum over the frames in which the face passes the quality rules."""
    reason: str | None = None
    """The reject reason of the last frame in which it does not."""


class Predictor:
    """Estimates ages with the trained `dldl` model of a workspace.

    The attribute `model` holds the model's metadata, which includes its training settings and its crop settings.
    """

    def __init__(self, workspace: Path | str = ".", device: Device | None = None) -> None:
        """Load the model from the directory `workspace` onto `device`, which is selected automatically if None.

        Raise `AgelineError` if the model is missing, untrained, damaged or incompatible.
        """
        disable_telemetry()
        self._workspace = Workspace(Path(workspace))
        device = device or select_device()
        self.model, weights = load_model(self._workspace.get_model_directory("dldl"), DldlMetadata)
        self._backbone = self.model.load_backbone(self.model.settings, self._workspace.cache_directory, device)
        self._face_backend = load_backend(self.model.faces, self._workspace.cache_directory, device)
        self._member_weights = weights.values()
        self._photo_loader = UserPhotoLoader(self._workspace, self.model.faces)

    def predict(self, file: Path | str) -> list[Estimate]:
        """Return an `Estimate` for each face of a photo, from left to right, or for each person in a video.

        A video is sampled twice a second, and its people are listed in order of first appearance. The list is empty
        if no face is detected. Raise `Rejected` if `file` cannot be read.
        """
        path = Path(file)
        if is_video(path):
            return self._predict_video(FileSlice(str(path.absolute()), 0, read_file_size(path), ""))
        photo, hint = self._photo_loader.load_photo(path)
        estimates = []
        for face, crop in self._iter_face_crops(photo, hint):
            person = _PersonObservations(face)
            self._add_observation(person, photo, face, crop)
            estimates.append(self._create_estimate(person))
        return estimates

    def predict_distribution(self, jpeg: bytes) -> np.ndarray:
        """Return the probability of each integer age from 0 to 120 for one face.

        `jpeg` must be an aligned crop that was made with the settings `model.crop`. No quality rule is applied.
        """
        return average_distributions(self._compute_logits(jpeg))[0]

    def _predict_video(self, video: FileSlice) -> list[Estimate]:
        from ...datasets.video.decoder import read_frames

        people: list[_PersonObservations] = []
        clusterer = IdentityClusterer()
        previous_interval = None
        for frame in read_frames(video):
            interval = frame.time_s // PREDICTION_INTERVAL_S
            if interval == previous_interval:
                continue
            previous_interval = interval
            indices_in_frame: list[int] = []
            for face, crop in self._iter_face_crops(frame, Hint()):
                embedding = self._face_backend.compute_embeddings(crop.view[None])[0]
                person_index = clusterer.assign_identity(embedding, indices_in_frame)
                indices_in_frame.append(person_index)
                if person_index == len(people):
                    people.append(_PersonObservations(face))
                self._add_observation(people[person_index], frame, face, crop)
                people[person_index].times_s.append(frame.time_s)
        if previous_interval is None:
            raise Rejected(Reason.UNREADABLE, "no frame can be decoded")
        return [self._create_estimate(person) for person in people]

    def _iter_face_crops(self, image: ImageSource, hint: Hint) -> Iterator[tuple[Face, FaceCrop]]:
        """Yield the faces from left to right, cropped and JPEG-encoded exactly like the training crops."""
        for face in sorted(self._face_backend.find_all_faces(image, hint), key=lambda face: face.box_xyxy[0]):
            yield face, crop_face(image, face, self.model.crop)

    def _add_observation(self, person: _PersonObservations, image: ImageSource, face: Face, crop: FaceCrop) -> None:
        if rejection := self._photo_loader.check_quality(image, face, crop.view):
            person.reason = str(rejection.reason)
        elif person.distribution_sum is None:
            person.distribution_sum = self.predict_distribution(crop.jpeg)
        else:
            person.distribution_sum += self.predict_distribution(crop.jpeg)

    def _compute_logits(self, jpeg: bytes) -> list[np.ndarray]:
        """Return each member's logits for the crop and its mirror image, in shape (1, 2, ages)."""
        if self.model.settings.is_frozen:
            features = self._backbone.extractor.extract_from_jpegs([jpeg])
            return [apply_head(features, weights)[1] for weights in self._member_weights]
        views = self._backbone.viewer.decode_views_with_flips([jpeg])[0]
        return [network.compute_outputs(views)[None] for network in self._fine_tuned_networks]

    @cached_property
    def _fine_tuned_networks(self) -> list[AgeNetwork]:
        from ..network import create_network_inputs

        inputs = create_network_inputs([], self._backbone, self.model.settings)
        return [inputs.load_network(weights, self.model.settings) for weights in self._member_weights]

    def _create_estimate(self, person: _PersonObservations) -> Estimate:
        box_xyxy = person.first_face.box_xyxy.round().astype(int).tolist()
        if person.distribution_sum is None:
            return Estimate(None, None, None, box_xyxy, person.times_s, person.reason)
        distributions = person.distribution_sum[None] / person.distribution_sum.sum()
        age, age_low, age_high = (
            round(float(ages[0]), 1)
            for ages in (compute_median_age(distributions), *compute_age_interval(distributions, self.model.tail))
        )
        return Estimate(age, min(age_low, age), max(age_high, age), box_xyxy, person.times_s)
