"""Writes the demo's synthetic sources: labeled photos, interview videos and annotated videos.

They use the formats of real sources, and deliberately include invalid inputs of the kinds that real sources have.
"""

import csv
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from PIL import Image
from scipy.io import savemat

from ...schemas.params import Params
from ...schemas.sources import Source
from .faces import SyntheticPerson, composite_portrait, render_synthetic_photo
from .settings import SAMPLE_CLIP_FRAMES, create_sample_params

SAMPLE_DIRECTORY = "data/raw/sample"
# With `mbtree` enabled, x264's output is not reproducible, and a video's split depends on its checksum.
SAMPLE_ENCODER_OPTIONS = {"preset": "veryfast", "crf": "20", "threads": "1", "mbtree": "0"}

SAMPLE_INTERVIEW_YEAR = 2015
INTERVIEW_VIDEO_SIZE = (320, 240)

ANNOTATED_VIDEO_SIZE = (160, 120)
ANNOTATED_VIDEO_FPS = 4
ANNOTATION_FPS = 24
SHOT_COUNT = 14
PERSON_SHOT_COUNT = 3
ANNOTATOR_COUNT = 5


class _PhotoSourceWriter:
    """Writes photos and their `labels.csv` to `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.rows: list[list[object]] = [["file", "age", "person", "gender", "landmarks"]]
        directory.mkdir(parents=True, exist_ok=True)

    def add_photo(
        self, file_name: str, age: object, person: SyntheticPerson, pixels: np.ndarray | None, landmarks: np.ndarray
    ) -> None:
        """Add a row to the table, and write the photo unless `pixels` is None."""
        if pixels is not None:
            Image.fromarray(pixels).save(self.directory / file_name, quality=90)
        gender = "female" if person.is_female else "male"
        self.rows.append([file_name, age, f"p{person.seed:04d}", gender, _format_landmarks(landmarks)])

    def write_table(self) -> None:
        with (self.directory / "labels.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(self.rows)


def write_sample_sources(workspace_root: Path) -> Params:
    """Write all demo sources to SAMPLE_DIRECTORY under `workspace_root`, and return the parameters that use them.

    `portraits` has enough people for a test split. `albums` labels some ages as ranges, and is cross-validated.
    """
    rng = np.random.default_rng(0)
    sample_directory = workspace_root / SAMPLE_DIRECTORY
    portraits = _PhotoSourceWriter(sample_directory / "portraits")
    albums = _PhotoSourceWriter(sample_directory / "albums")
    for writer, seeds, photos_per_person in ((portraits, range(110), 2), (albums, range(1000, 1025), 6)):
        for seed in seeds:
            person = SyntheticPerson(seed, is_female=bool(seed % 2))
            for age in rng.choice(np.arange(1, 80, 3), photos_per_person, replace=False) + rng.integers(3):
                age_label = f"{age - age % 5}-{age - age % 5 + 4}" if writer is albums and seed % 5 == 0 else age
                pixels, landmarks = render_synthetic_photo(person, age, rng)
                writer.add_photo(f"p{seed:04d}_{age:02d}.jpg", age_label, person, pixels, landmarks)
    _add_invalid_inputs(portraits, rng)
    portraits.write_table()
    albums.write_table()
    sources = {
        name: Source(kind="table", path=f"{SAMPLE_DIRECTORY}/{name}/labels.csv") for name in ("portraits", "albums")
    }
    write_interview_sample(sample_directory / "talks", rng)
    sources["talks"] = Source(kind="interviews", path=f"{SAMPLE_DIRECTORY}/talks/talks.csv")
    write_tvsum_sample(sample_directory / "stories", rng)
    sources["stories"] = Source(kind="tvsum", path=f"{SAMPLE_DIRECTORY}/stories")
    write_summe_sample(sample_directory / "outings", rng)
    sources["outings"] = Source(kind="summe", path=f"{SAMPLE_DIRECTORY}/outings")
    return create_sample_params(sources)


def write_interview_sample(directory: Path, rng: np.random.Generator) -> None:
    """Write videos of moving heads to `directory`, and an `interviews` table with each first frame's landmarks."""
    directory.mkdir(parents=True, exist_ok=True)
    long_count = SAMPLE_CLIP_FRAMES + 10
    short_count = SAMPLE_CLIP_FRAMES - 10
    shots_by_file_name = {
        **{f"talk_{age}.mp4": [_render_interview_shot(2000 + age, age, long_count, rng)] for age in (19, 36, 52, 71)},
        "scene_cut.mp4": [
            _render_interview_shot(seed, age, short_count, rng) for seed, age in ((2100, 30), (2101, 60))
        ],
        "too_short.mp4": [_render_interview_shot(2102, 45, short_count, rng)],
    }
    rows: list[list[object]] = [["file", "person", "birth_year", "interview_year", "landmarks"]]
    for file_name, shots in shots_by_file_name.items():
        write_sample_video(directory / file_name, [pixels for _, _, frames in shots for pixels, _ in frames], 25)
        seed, age, first_shot_frames = shots[0]
        _, first_landmarks = first_shot_frames[0]
        birth_year = SAMPLE_INTERVIEW_YEAR - age
        rows.append([file_name, f"p{seed}", birth_year, SAMPLE_INTERVIEW_YEAR, _format_landmarks(first_landmarks)])
    with (directory / "talks.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def write_tvsum_sample(directory: Path, rng: np.random.Generator) -> None:
    """Write ten annotated videos to `directory`, in TVSum's layout."""
    lines = []
    for index in range(10):
        ratings = _write_annotated_video(directory / "video" / f"story_{index}.mp4", rng)
        lines += [f"story_{index}\tdrawn\t{','.join(map(str, annotator_ratings))}\n" for annotator_ratings in ratings]
    (directory / "data").mkdir(exist_ok=True)
    (directory / "data" / "ydata-tvsum50-anno.tsv").write_text("".join(lines), encoding="utf-8")


def write_summe_sample(directory: Path, rng: np.random.Generator) -> None:
    """Write eight annotated videos to `directory`, in SumMe's layout."""
    (directory / "GT").mkdir(parents=True, exist_ok=True)
    for index in range(8):
        is_selected = _write_annotated_video(directory / "videos" / f"outing_{index}.mp4", rng) >= 4
        variables = {"user_score": is_selected.T.astype(float), "FPS": ANNOTATION_FPS}
        savemat(directory / "GT" / f"outing_{index}.mat", variables)


def write_sample_video(path: Path, frames: list[np.ndarray], frame_rate: int) -> None:
    """Encode the RGB `frames` to `path` as reproducible H.264."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream("libx264", frame_rate, SAMPLE_ENCODER_OPTIONS)
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def _format_landmarks(landmarks: np.ndarray) -> str:
    return " ".join(f"{value:.1f}" for value in landmarks.ravel())


def _add_invalid_inputs(writer: _PhotoSourceWriter, rng: np.random.Generator) -> None:
    """Add one valid photo, and inputs that are named after the reason for which a build rejects them."""
    person = SyntheticPerson(900, is_female=True)
    pixels, landmarks = render_synthetic_photo(person, 30, rng)
    writer.add_photo("original.jpg", 30, person, pixels, landmarks)
    writer.add_photo("duplicate.jpg", 30, person, pixels, landmarks)
    writer.add_photo(
        "near_duplicate.jpg", 30, person, cv2.resize(pixels, None, fx=0.9, fy=0.9), (landmarks + 0.5) * 0.9 - 0.5
    )
    writer.add_photo("blurred.jpg", 30, person, cv2.GaussianBlur(pixels, (0, 0), 8), landmarks)
    writer.add_photo("too_small.jpg", 30, person, cv2.resize(pixels, None, fx=0.1, fy=0.1), landmarks * 0.1)
    writer.add_photo("cut_off.jpg", 30, person, pixels[:, : int(landmarks[2, 0])], landmarks)
    writer.add_photo("impossible_age.jpg", 230, person, pixels, landmarks)
    writer.add_photo("bad_label.jpg", "thirty", person, pixels, landmarks)
    writer.add_photo("missing_file.jpg", 30, person, None, landmarks)
    writer.add_photo("unreadable.jpg", 30, person, None, landmarks)
    (writer.directory / "unreadable.jpg").write_bytes((writer.directory / "original.jpg").read_bytes()[:2000])
    pixels, landmarks = render_synthetic_photo(person, 55, rng)
    for age in (55, 25):
        writer.add_photo(f"age_conflict_{age}.jpg", age, person, pixels, landmarks)


def _render_interview_shot(
    seed: int, age: int, frame_count: int, rng: np.random.Generator
) -> tuple[int, int, list[tuple[np.ndarray, np.ndarray]]]:
    """Return `seed`, `age`, and the pixels and landmarks of each frame of a head that moves sinusoidally."""
    portrait = SyntheticPerson(seed, is_female=bool(seed % 2)).draw_portrait(age)
    background = cv2.resize(rng.uniform(60, 240, (2, 2, 3)), INTERVIEW_VIDEO_SIZE)
    poses = np.sin(np.arange(frame_count)[:, None] / rng.uniform(8, 20, 3))
    frames = [composite_portrait(portrait, background, 6 * roll, 0.9, (14 * x, 5 * y + 8)) for roll, x, y in poses]
    return seed, age, frames


def _write_annotated_video(path: Path, rng: np.random.Generator) -> np.ndarray:
    """Write a video of scenery with a few shots of people, and return simulated ratings that favor those shots.

    The ratings have one row per annotator, and one column per frame at ANNOTATION_FPS, which is not the video's rate.
    """
    is_person_shot = rng.permutation(SHOT_COUNT) < PERSON_SHOT_COUNT
    shot_durations_s = rng.integers(2, 5, SHOT_COUNT)
    frames = []
    for has_person, frame_count in zip(is_person_shot, shot_durations_s * ANNOTATED_VIDEO_FPS, strict=True):
        background = _draw_background(rng)
        if has_person:
            person = SyntheticPerson(int(rng.integers(3000, 4000)), is_female=bool(rng.integers(2)))
            portrait = person.draw_portrait(rng.uniform(5, 70))
            poses = rng.uniform(-1, 1, (frame_count, 3))
            frames += [
                composite_portrait(portrait, background, 20 * roll, 0.45, (40 * x, 8 * y))[0] for roll, x, y in poses
            ]
        else:
            frames += [np.roll(background, shift_px, axis=1) for shift_px in range(frame_count)]
    write_sample_video(path, frames, ANNOTATED_VIDEO_FPS)
    mean_ratings = np.where(is_person_shot, 4.2, 1.8)
    shot_ratings = rng.normal(mean_ratings, 0.7, (ANNOTATOR_COUNT, SHOT_COUNT)).round().clip(1, 5).astype(int)
    return shot_ratings.repeat(shot_durations_s * ANNOTATION_FPS, axis=1)


def _draw_background(rng: np.random.Generator) -> np.ndarray:
    background = cv2.resize(rng.uniform(60, 240, (2, 2, 3)), ANNOTATED_VIDEO_SIZE).astype(np.uint8)
    for vertices in rng.integers(0, ANNOTATED_VIDEO_SIZE, (rng.integers(2, 9), rng.integers(3, 6), 2)):
        cv2.fillPoly(background, [vertices.astype(np.int32)], rng.uniform(0, 255, 3).tolist(), cv2.LINE_AA)
    return background
