"""Photos for tests: scikit-image's public-domain astronaut, synthetic faces, and FG-NET if present."""

import io
import zipfile
from contextlib import suppress
from functools import cache

import numpy as np
import skimage.data
from PIL import Image
from pillow_heif import register_heif_opener

from ageline.datasets.demo.faces import SyntheticPerson, render_synthetic_photo
from ageline.datasets.faces.backend import load_backend
from ageline.datasets.faces.crop import crop_face
from ageline.datasets.image import Photo
from ageline.schemas.build_settings import CropSettings, FaceSettings
from ageline.schemas.reasons import Rejected
from ageline.schemas.record import Hint

from .paths import REAL_DATA_DIRECTORY, TEST_MODELS_DIRECTORY

ASTRONAUT_EYES_XY = (203, 101, 247, 103)
# Most drawn faces are similar to the face network. No two of these exceed a cosine of 0.4.
DISSIMILAR_FACE_SEEDS = (22, 518, 370, 82, 118, 588, 584, 647)

register_heif_opener()  # For writing HEIF files.


def load_astronaut_image():
    return Image.fromarray(skimage.data.astronaut())


def encode_pil_image(image, image_format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def decode_pil_image(data):
    return Image.open(io.BytesIO(data))


@cache
def load_fgnet_photos():
    """Return FG-NET's JPEGs by file name, such as 001A02.JPG."""
    with zipfile.ZipFile(REAL_DATA_DIRECTORY / "FGNET.zip") as archive:
        names = sorted(name for name in archive.namelist() if name.lower().endswith(".jpg"))
        return {name.split("/")[-1]: archive.read(name) for name in names}


def draw_photo(seed):
    """Return the JPEG of a drawn face, whose person, age and pose depend on `seed`."""
    rng = np.random.default_rng(seed)
    pixels, _ = render_synthetic_photo(SyntheticPerson(seed, is_female=bool(seed % 2)), int(rng.integers(2, 80)), rng)
    return encode_pil_image(Image.fromarray(pixels), quality=90)


def create_dissimilar_photos():
    """Return eight drawn faces that the real face network does not link into a group."""
    return [draw_photo(seed) for seed in DISSIMILAR_FACE_SEEDS]


@cache
def create_distinct_photos(count):
    """Return `count` drawn faces that the real detector finds, and that are not duplicates. They may share a group.

    The limits leave a margin to the build's thresholds, so that no processor's rounding makes a reject of one.
    """
    backend = load_backend(FaceSettings(), TEST_MODELS_DIRECTORY, "cpu")
    photos = []
    embeddings = np.zeros((0, 512))
    for data in map(draw_photo, range(5 * count)):
        photo = Photo(data)
        with suppress(Rejected):
            face = backend.find_labeled_face(photo, Hint())
            embedding = backend.compute_embeddings(crop_face(photo, face, CropSettings()).view[None])[0]
            if face.score > 0.66 and abs(face.roll_degrees) < 20 and (embeddings @ embedding < 0.8).all():
                photos.append(data)
                embeddings = np.vstack([embeddings, embedding])
        if len(photos) == count:
            return photos
    raise AssertionError(f"Only {len(photos)} of {count} drawn faces are distinct.")
