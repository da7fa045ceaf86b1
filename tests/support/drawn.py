"""A small workspace of synthetic faces, which needs no public data set."""

import numpy as np
import pandas as pd
from PIL import Image

from ageline.datasets.demo.faces import SyntheticPerson, composite_portrait, render_synthetic_photo

from .annotated import create_eccv16_video, encode_eccv16_h5
from .files import write_files
from .photos import encode_pil_image
from .videos import write_video

SYNTHETIC_WORKSPACE_PARAMS = """sources:
  named: {kind: table, path: raw/named}
  extra: {kind: table, path: raw/extra, optional: true}
  talks: {kind: interviews, path: raw/talks}
  stories: {kind: eccv16, path: raw/stories.h5, f_score_by: max, optional: true}
faces: {backend: supplied}
clips: {frames: 10}
split: {val: 0.3, test: 0.3}
"""
SYNTHETIC_PEOPLE_BY_SOURCE = {
    "named": ("Li Na", "Lina", "AB", "Nan", "Ann Example"),
    "extra": ("AB", "Bo Example", "Cy Example"),
}
SYNTHETIC_PHOTO_AGES = (10, 40)


def format_landmarks(landmarks):
    return " ".join(f"{value:.1f}" for value in np.ravel(landmarks))


def create_synthetic_workspace(root):
    """Create a workspace with the photos `<index>_<age>.jpg` per person, and an unreadable file per photo source."""
    rng = np.random.default_rng(0)
    for source, people in SYNTHETIC_PEOPLE_BY_SOURCE.items():
        files = {"broken.jpg": "no photo"}
        rows = [f"broken.jpg,30,,{format_landmarks(np.arange(10))}"]
        for index, name in enumerate(people):
            person = SyntheticPerson(int(rng.integers(10**6)), is_female=bool(index % 2))
            for age in SYNTHETIC_PHOTO_AGES:
                pixels, landmarks = render_synthetic_photo(person, age, rng)
                files[f"{index}_{age}.jpg"] = encode_pil_image(Image.fromarray(pixels), quality=90)
                rows.append(f"{index}_{age}.jpg,{age},{name},{format_landmarks(landmarks)}")
        write_files(root / "raw" / source, files | {"labels.csv": "\n".join(["file,age,person,landmarks", *rows])})
    portrait = SyntheticPerson(7, is_female=False).draw_portrait(30)
    background = np.full((240, 320, 3), 150.0)
    frames = [composite_portrait(portrait, background, 0, 0.9, (index, 0)) for index in range(20)]
    write_video(root / "raw/talks/talk.mp4", [pixels for pixels, _ in frames])
    row = f"talk.mp4,Di Example,1980,2010,{format_landmarks(frames[0][1])}"
    files = {
        "raw/talks/talks.csv": f"file,person,birth_year,interview_year,landmarks\n{row}\n",
        "raw/stories.h5": encode_eccv16_h5({f"video_{index}": create_eccv16_video(index) for index in range(2)}),
        "params.yaml": SYNTHETIC_WORKSPACE_PARAMS,
    }
    return write_files(root, files)


def read_manifest(root):
    return pd.read_parquet(root / "data/dataset/manifest.parquet").set_index("key")
