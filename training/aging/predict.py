"""Ages the faces in a user's photo or video with a workspace's trained model."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...datasets.faces.backend import Face, load_backend
from ...datasets.faces.crop import FaceCrop, crop_face, decode_crop, encode_crop
from ...datasets.file_io import FileSlice
from ...datasets.hardware import Device, get_thread_count
from ...datasets.image import ImageSource
from ...datasets.progress import track_progress
from ...datasets.video.decoder import DecodedFrame, VideoDecoder, open_video
from ...schemas.build_settings import CropSettings
from ...schemas.errors import AgelineError
from ...schemas.reasons import Reason, Rejected
from ...schemas.workspace import Workspace
from ..dldl.model import compute_age_quantile
from ..dldl.predict import Predictor
from ..inference import IdentityClusterer, UserPhotoLoader, read_file_size
from ..model_io import WeightArrays, load_model
from .export import FrameEdits, reject_animated_image, write_aged_photo, write_aged_video
from .model import STUDENT_WEIGHTS_KEY, AgingMetadata, AgingRequest
from .tracking import AgingTrack, track_all_faces
from .window import FaceWindow, add_residual, extract_face_window, extract_window_from_crop

MAX_CALIBRATION_SAMPLES = 3  # Face crops per person.
CALIBRATION_GAINS = (0.5, 0.8, 1.2)  # The residual scales at which the resulting age is estimated.
AGING_FRAME_BATCH_SIZE = 8

FaceEditor = Callable[[Sequence[FaceWindow]], np.ndarray]
"""Maps consecutive windows of one face to their residuals."""


class AgingCalibration(NamedTuple):
    age: float
    gain: float
    """The factor that scales the residuals."""


class TrackedPerson:
    """One person in the input, with the face samples from which their age and gain are estimated."""

    def __init__(self, compute_embedding: Callable[[], np.ndarray], crop_settings: CropSettings, input_px: int) -> None:
        self.get_embedding = cache(compute_embedding)
        self._crop_settings = crop_settings
        self._input_px = input_px
        self._samples: list[tuple[np.ndarray, FaceWindow]] = []
        self.has_usable_sample = False
        """Whether any sample passes the quality rules. If none does, the estimated age is not reported."""

    @property
    def has_enough_samples(self) -> bool:
        return len(self._samples) == MAX_CALIBRATION_SAMPLES

    def add_sample(self, image: ImageSource, face: Face, crop: FaceCrop, is_usable: bool) -> None:
        image_size = (image.width, image.height)
        pixels = decode_crop(crop.jpeg)
        window = extract_window_from_crop(pixels, crop.transform, face.landmarks, image_size, self._input_px)
        self._samples.append((pixels, window))
        self.has_usable_sample = self.has_usable_sample or is_usable

    def calibrate_gain(
        self, predictor: Predictor, create_editor: Callable[[float], FaceEditor], target_age: float
    ) -> AgingCalibration:
        """Return the estimated age, and the gain at which `predictor` estimates the edited face at `target_age`.

        The same step shifts the apparent age of different faces by different amounts. `create_editor` takes the
        current age.
        """
        zero_residuals = [np.zeros(window.pixels.shape, np.float32) for _, window in self._samples]
        age = round(self._estimate_age(predictor, zero_residuals))
        residuals = [create_editor(age)([window])[0] for _, window in self._samples]
        edited_ages = [
            self._estimate_age(predictor, [gain * residual for residual in residuals]) for gain in CALIBRATION_GAINS
        ]
        sign = np.sign(target_age - age)
        monotonic_ages = np.maximum.accumulate(sign * np.array([age, *edited_ages]))
        return AgingCalibration(age, float(np.interp(sign * target_age, monotonic_ages, (0, *CALIBRATION_GAINS))))

    def _estimate_age(self, predictor: Predictor, residuals: list[np.ndarray]) -> float:
        distributions = []
        for (pixels, window), residual in zip(self._samples, residuals, strict=True):
            edited = pixels.copy()
            add_residual(edited, residual, window.transform)
            distributions.append(predictor.predict_distribution(encode_crop(edited, self._crop_settings)))
        return float(compute_age_quantile(np.mean(distributions, axis=0)[None], 0.5)[0])


class AgingPipeline:
    """Detects, tracks and ages every face in a file. If `current_age` is None, each person's age is estimated."""

    def __init__(
        self,
        workspace: Workspace,
        target_age: float,
        current_age: float | None,
        gender: str | None,
        exact: bool,
        device: Device,
    ) -> None:
        self._model, weights = load_model(workspace.get_model_directory("aging"), AgingMetadata)
        self._check_age(target_age, description="--to")
        if current_age is not None:
            self._check_age(current_age, description="--from")
        self._target_age = target_age
        self._gender = gender
        self._input_px = self._model.settings.synthesis.input_px
        self._face_backend = load_backend(self._model.faces, workspace.cache_directory, device)
        self._photo_loader = UserPhotoLoader(workspace, self._model.faces)
        self._age_or_predictor = Predictor(workspace.root, device) if current_age is None else current_age
        self._calibrations: dict[TrackedPerson, Future[AgingCalibration]] = {}
        self._crop_settings = (
            self._age_or_predictor.model.crop if isinstance(self._age_or_predictor, Predictor) else self._model.crop
        )
        # During face detection, this thread imports PyTorch, which takes seconds, and then calibrates each person.
        self._calibration_executor = ThreadPoolExecutor(1)
        self._editor_factory_future = self._calibration_executor.submit(
            _load_editor_factory, workspace, self._model, weights, exact, device
        )

    def process_photo(self, input_path: Path, output_path: Path, file_format: str) -> list[float | None]:
        """Write the aged photo. Return each face's original age, or None for a face that cleaning would reject."""
        photo, hint = self._photo_loader.load_photo(input_path)
        reject_animated_image(input_path)
        faces = sorted(self._face_backend.find_all_faces(photo, hint), key=lambda face: face.box_xyxy[0])
        if not faces:
            raise Rejected(Reason.NO_FACE, "no face was found")
        pixels = photo.get_pixels().copy()
        people = [self._create_person(photo, face) for face in faces]
        for face, person in zip(faces, people, strict=True):
            self._collect_face_sample(person, photo, face)
            window = extract_face_window(photo, face.landmarks, self._input_px)
            add_residual(pixels, self._create_calibrated_editor(person)([window])[0], window.transform)
        write_aged_photo(input_path, photo.get_pixels(), pixels, output_path, file_format)
        return self._list_ages(people)

    def process_video(self, input_path: Path, output_path: Path, container_format: str) -> list[float | None]:
        """Write the aged video. Return each person's original age, or None if cleaning would reject their samples."""
        video = FileSlice(str(input_path.absolute()), 0, read_file_size(input_path), "")
        thread_count = get_thread_count("cpu")
        people, people_by_track, frame_count = self._track_people(video, thread_count)
        iter_edits = partial(self._iter_frame_edits, people_by_track=people_by_track)
        with track_progress("Aging", frame_count) as advance:
            for _ in write_aged_video(video, iter_edits, output_path, container_format, thread_count):
                advance(1)
        return self._list_ages(people)

    def _check_age(self, age: float, description: str) -> None:
        min_age, max_age = self._model.ages
        if not min_age <= age <= max_age:
            raise AgelineError(
                f"The model's training photos cover the ages {min_age:g} to {max_age:g}, but {description} is {age:g}."
            )

    def _list_ages(self, people: list[TrackedPerson]) -> list[float | None]:
        return [
            self._submit_calibration(person).result().age if person.has_usable_sample else None for person in people
        ]

    def _collect_face_sample(self, person: TrackedPerson, image: ImageSource, face: Face) -> None:
        if not person.has_enough_samples:
            crop = crop_face(image, face, self._crop_settings)
            person.add_sample(image, face, crop, is_usable=not self._photo_loader.check_quality(image, face, crop.view))

    def _track_people(
        self, video: FileSlice, thread_count: int
    ) -> tuple[list[TrackedPerson], dict[AgingTrack, TrackedPerson], int]:
        """Return the people in `video`, the person of each track, and the frame count.

        Tracks are clustered by identity, so that a person has one age in all of their shots.
        """
        clusterer = IdentityClusterer()
        people: list[TrackedPerson] = []
        person_indices: dict[AgingTrack, int] = {}

        def register_faces(frame: DecodedFrame, faces_by_track: dict[AgingTrack, Face]) -> None:
            for track, face in faces_by_track.items():
                if track not in person_indices:
                    candidate = self._create_person(frame, face)
                    used_indices = [person_indices[other] for other in faces_by_track if other in person_indices]
                    # The first track is embedded only once there is a second, so one track loads no identity network.
                    if len(person_indices) == 1:
                        clusterer.assign_identity(people[0].get_embedding(), [])
                    index = clusterer.assign_identity(candidate.get_embedding(), used_indices) if person_indices else 0
                    person_indices[track] = index
                    if index == len(people):
                        people.append(candidate)
                person = people[person_indices[track]]
                self._collect_face_sample(person, frame, face)
                if person.has_enough_samples:
                    self._submit_calibration(person)

        frame_count = 0
        with open_video(video) as container:
            decoder = VideoDecoder(container, thread_count)
            estimated_frame_count = round((container.duration or 0) / 1e6 * decoder.frame_rate)
            with track_progress("Finding faces", estimated_frame_count) as advance:
                for detections in track_all_faces(decoder.iter_frames(0, include_corrupt=True), self._face_backend):
                    for frame, faces_by_track in detections:
                        register_faces(frame, faces_by_track)
                    advance(1)
                    frame_count += 1
        if not people:
            raise Rejected(Reason.NO_FACE, "no face was found" if frame_count else "no frame can be decoded")
        return people, {track: people[index] for track, index in person_indices.items()}, frame_count

    def _iter_frame_edits(
        self, frames: Iterator[DecodedFrame], people_by_track: dict[AgingTrack, TrackedPerson]
    ) -> Generator[tuple[DecodedFrame, FrameEdits]]:
        """Yield each frame with its edits. A thread decodes and ages the next batch while the caller encodes."""
        batches = self._iter_edit_batches(frames, people_by_track)
        with ThreadPoolExecutor(1) as executor:
            next_batch = executor.submit(next, batches, None)
            while batch := next_batch.result():
                next_batch = executor.submit(next, batches, None)
                yield from batch

    def _iter_edit_batches(
        self, frames: Iterator[DecodedFrame], people_by_track: dict[AgingTrack, TrackedPerson]
    ) -> Iterator[list[tuple[DecodedFrame, FrameEdits]]]:
        pending_tracks = sorted(people_by_track, key=lambda track: -track.start_frame)
        active_tracks: list[tuple[int, np.ndarray, FaceEditor]] = []
        for batch_index, batch in enumerate(batched(frames, AGING_FRAME_BATCH_SIZE, strict=False)):
            batch_start = batch_index * AGING_FRAME_BATCH_SIZE
            while pending_tracks and pending_tracks[-1].start_frame < batch_start + len(batch):
                track = pending_tracks.pop()
                landmarks = track.compute_landmarks()
                editor = self._create_calibrated_editor(people_by_track[track])
                active_tracks.append((track.start_frame, landmarks, editor))
            active_tracks = [
                (track_start, landmarks, editor)
                for track_start, landmarks, editor in active_tracks
                if track_start + len(landmarks) > batch_start
            ]
            edits = defaultdict(list)
            for track_start, landmarks, editor in active_tracks:
                offset = batch_start - track_start
                indices = [index for index in range(len(batch)) if 0 <= offset + index < len(landmarks)]
                windows = [
                    extract_face_window(batch[index], landmarks[offset + index], self._input_px) for index in indices
                ]
                for index, window, residual in zip(indices, windows, editor(windows), strict=True):
                    edits[index].append((residual, window.transform))
            yield [(frame, edits[index]) for index, frame in enumerate(batch)]

    def _create_person(self, image: ImageSource, face: Face) -> TrackedPerson:
        view = crop_face(image, face, self._crop_settings).view
        return TrackedPerson(
            lambda: self._face_backend.compute_embeddings(view[None])[0], self._crop_settings, self._input_px
        )

    def _submit_calibration(self, person: TrackedPerson) -> Future[AgingCalibration]:
        """Return the future calibration of `person`, and submit it on the first call."""

        def calibrate_person() -> AgingCalibration:
            if isinstance(self._age_or_predictor, Predictor):
                create_editor = partial(self._create_unscaled_editor, person)
                return person.calibrate_gain(self._age_or_predictor, create_editor, self._target_age)
            return AgingCalibration(self._age_or_predictor, 1)

        if person not in self._calibrations:
            self._calibrations[person] = self._calibration_executor.submit(calibrate_person)
        return self._calibrations[person]

    def _create_unscaled_editor(self, person: TrackedPerson, age: float) -> FaceEditor:
        if not person.has_usable_sample:
            # This estimate is unreliable and unreported, so clamp it rather than fail for the other faces too.
            min_age, max_age = self._model.ages
            age = min(max(age, min_age), max_age)
        self._check_age(age, description="a face's estimated age, which --from overrides,")
        return self._editor_factory_future.result()(AgingRequest(age, self._target_age, self._gender), person)

    def _create_calibrated_editor(self, person: TrackedPerson) -> FaceEditor:
        calibration = self._submit_calibration(person).result()
        editor = self._create_unscaled_editor(person, calibration.age)
        return lambda windows: calibration.gain * editor(windows)


def _load_editor_factory(
    workspace: Workspace, model: AgingMetadata, weights: dict[str, WeightArrays], exact: bool, device: Device
) -> Callable[[AgingRequest, TrackedPerson], FaceEditor]:
    if exact:
        from .variants import InversionEditorFactory

        factory = InversionEditorFactory(workspace, model, weights, device)
        return lambda request, person: factory.create_editor(request, person.get_embedding())
    import torch

    from ..torch_runtime import load_weights
    from .student import FastFaceEditor, StudentNetwork

    torch.set_num_threads(max(1, get_thread_count("cpu") // 2))  # The video encoder uses the other cores.
    student = load_weights(StudentNetwork(model.settings.synthesis.input_px), weights[STUDENT_WEIGHTS_KEY]).to(device)
    return lambda request, _: FastFaceEditor(student, model, request)
