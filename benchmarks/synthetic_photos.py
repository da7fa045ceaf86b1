"""Generates photos of other sizes and in larger numbers from the faces of FG-NET and UTKFace.

Each `create_*` function of a photo `index` is deterministic, and returns an age, a file suffix and the encoded image.
"""

import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import cv2
import numpy as np
import skimage.data
from measure import REPOSITORY_ROOT

from ageline.datasets.hardware import count_usable_cores

sys.path.append(str(REPOSITORY_ROOT / "tests"))
from support.paths import REAL_DATA_DIRECTORY
from support.photos import load_fgnet_photos


def decode_image(data):
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)


@cache
def load_utkface_photos():
    """Return the age and the JPEG bytes of each UTKFace photo."""
    with tarfile.open(REAL_DATA_DIRECTORY / "UTKFace.tar.gz") as archive:
        files = [
            (member.name.split("/")[-1], archive.extractfile(member).read()) for member in archive if member.isfile()
        ]
    return [(int(name.split("_")[0]), data) for name, data in files if name.endswith(".jpg")]


@cache
def create_background(width, height):
    """Return a background image, and simulated sensor noise, which accounts for most of a camera JPEG's size."""
    background = cv2.resize(skimage.data.coffee()[..., ::-1], (width, height), interpolation=cv2.INTER_CUBIC)
    return background, np.random.default_rng(0).normal(0, 3, (height, width, 1)).astype(np.int8).repeat(3, axis=2)


def create_composite_photo(index, image_size, photo_heights):
    """Paste an FG-NET photo for each of `photo_heights` side by side on a background. The age is that of the first."""
    background, noise = create_background(*image_size)
    names = sorted(load_fgnet_photos())
    canvas = background.copy()
    left = image_size[0] // 20
    for position, height in enumerate(photo_heights):
        name = names[(index + 97 * position) % len(names)]
        photo = cv2.resize(decode_image(load_fgnet_photos()[name]), (height * 4 // 5, height))
        canvas[image_size[1] // 6 :, left:][:height, : photo.shape[1]] = photo
        left += photo.shape[1]
    jpeg = cv2.imencode(".jpg", cv2.add(canvas, noise, dtype=cv2.CV_8U), [cv2.IMWRITE_JPEG_QUALITY, 92])[1]
    return int(names[index % len(names)][4:6]), ".jpg", jpeg


def create_12_megapixel_photo(index):
    return create_composite_photo(index, (4000, 3000), [800 + 150 * (index % 10)])


def create_group_photo(index):
    """Return a 1080p photo with one large face and four small faces."""
    return create_composite_photo(index, (1920, 1080), [700 + index // 1002 * 20, 220, 220, 220, 220])


def create_small_png(index):
    age, data = load_utkface_photos()[index]
    pixels = cv2.resize(decode_image(data), (128, 128), interpolation=cv2.INTER_AREA)
    return age, ".png", cv2.imencode(".png", pixels)[1]


def create_utkface_variant(index):
    """Return a UTKFace photo. Each pass through the data set has a smaller size and a lower brightness."""
    pass_index, photo_index = divmod(index, len(load_utkface_photos()))
    age, data = load_utkface_photos()[photo_index]
    resized = cv2.resize(decode_image(data), (200 - 4 * pass_index,) * 2)
    pixels = cv2.convertScaleAbs(resized, alpha=1 - 0.02 * pass_index)
    jpeg = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 80])[1]
    # UTKFace contains duplicates, so append `index` to give each file a distinct checksum.
    return age, ".jpg", np.append(jpeg, np.frombuffer(str(index).encode(), np.uint8))


def write_source(directory, create_photo, photo_count):
    """Write `photo_count` photos to `directory`, and return their source entry for `params.yaml`."""

    def write_photo(index):
        age, suffix, data = create_photo(index)
        gender = ("female", "male")[index % 2]  # An arbitrary label, so that `dcp` has two populations.
        path = directory / str(age) / gender / f"{index}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.tobytes())

    write_photo(0)  # Fill the function caches before the threads start.
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        list(pool.map(write_photo, range(1, photo_count)))
    return {"kind": "pattern", "path": str(directory), "pattern": "{age}/{gender}/#"}
