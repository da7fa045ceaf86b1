"""The photo decoder, on damaged files, high bit depths and color profiles."""

import io
import struct
import sys

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms

from ageline.datasets.image import Photo
from ageline.schemas.reasons import Rejected
from ageline.training.aging.export import write_aged_photo
from support.commands import run_command
from support.photos import decode_pil_image, encode_pil_image, load_astronaut_image

END_MARKER = b"\xff\xd9"
PROPHOTO_XYZ = {b"rXYZ": (0.7977, 0.288, 0), b"gXYZ": (0.1352, 0.7119, 0), b"bXYZ": (0.0313, 0.0001, 0.8249)}


def measure_error(pixels, expected):
    return np.abs(np.asarray(pixels, float) - np.asarray(expected)).mean()


def create_wide_gamut_profile():
    """Return Pillow's sRGB profile with ProPhoto's primaries."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, values in PROPHOTO_XYZ.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in values))
    return bytes(profile)


def encode_wide_gamut(image_format):
    profile = create_wide_gamut_profile()
    converted = ImageCms.profileToProfile(load_astronaut_image(), ImageCms.createProfile("sRGB"), io.BytesIO(profile))
    return encode_pil_image(converted, image_format, quality=95, icc_profile=profile)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("ending", [b"", END_MARKER + b"trailer", bytes(900) + END_MARKER, bytes(900)], ids=range(4))
def test_complete_jpeg_decodes_with_any_ending(progressive, ending):
    data = encode_pil_image(load_astronaut_image(), progressive=progressive)
    assert np.array_equal(Photo(data[:-2] + ending).get_pixels(), decode_pil_image(data))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("mode", "progressive"), [("RGB", False), ("RGB", True), ("L", False), ("CMYK", False)])
def test_truncated_jpeg_is_unreadable(seed, mode, progressive):
    data = encode_pil_image(load_astronaut_image().convert(mode), progressive=progressive)
    size = int(np.random.default_rng(seed).uniform(0.1, 0.9) * len(data))
    for ending in (b"", END_MARKER, bytes(len(data) - size), bytes(len(data) - size) + END_MARKER):
        with pytest.raises(Rejected, match="unreadable"):
            Photo(data[:size] + ending).get_pixels()


def test_decoder_warning_does_not_hide_truncation():
    data = encode_pil_image(load_astronaut_image()).replace(b"\xff\xdb", b"junk\xff\xdb", 1)
    assert measure_error(Photo(data).get_pixels(), load_astronaut_image()) < 5
    with pytest.raises(Rejected, match="unreadable"):
        Photo(data[: len(data) // 2] + END_MARKER).get_pixels()


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
def test_high_bit_depth_is_scaled(suffix, mode, bit_depth):
    image = load_astronaut_image().convert(mode)
    values = (np.asarray(image) / 255 * (2**bit_depth - 1)).round().astype(np.uint16)
    data = cv2.imencode(suffix, values[..., ::-1] if mode == "RGB" else values)[1].tobytes()
    assert measure_error(Photo(data).get_pixels(), image.convert("RGB")) < 1


@pytest.mark.parametrize("white_level", [1, 255])
def test_float_values_are_scaled(white_level):
    gray_image = load_astronaut_image().convert("L")
    data = encode_pil_image(Image.fromarray(np.asarray(gray_image, np.float32) * white_level / 255), "TIFF")
    assert measure_error(Photo(data).get_pixels(), gray_image.convert("RGB")) < 1


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_color_profile_is_applied(image_format):
    data = encode_wide_gamut(image_format)
    assert (
        measure_error(Photo(data).get_pixels(), load_astronaut_image())
        < 4
        < measure_error(decode_pil_image(data), load_astronaut_image())
    )


def test_damaged_profile_is_ignored():
    assert np.array_equal(
        Photo(encode_pil_image(load_astronaut_image(), "PNG", icc_profile=b"junk")).get_pixels(), load_astronaut_image()
    )


def test_aged_photo_keeps_wide_gamut_pixels(tmp_path):
    (tmp_path / "in.png").write_bytes(encode_wide_gamut("PNG"))
    before = Photo((tmp_path / "in.png").read_bytes()).get_pixels()
    after = before.copy()
    after[:100] = (200, 100, 50)
    write_aged_photo(tmp_path / "in.png", before, after, tmp_path / "out.png", "PNG")
    original, written = (np.asarray(Image.open(tmp_path / name)) for name in ("in.png", "out.png"))
    assert np.array_equal(original[100:], written[100:])
    assert measure_error(Photo((tmp_path / "out.png").read_bytes()).get_pixels(), after) < 1


def test_imports_change_no_process_wide_state(tmp_path):
    script = """
import os, warnings
import cv2, pyarrow, pydantic, ruamel.yaml
from PIL import Image
Image.init()
def get_state():
    return Image.MAX_IMAGE_PIXELS, list(Image.ID), list(warnings.filters), dict(os.environ)
before = get_state()
import ageline.datasets.shards.reader, ageline.datasets.shards.views, ageline.datasets.summaries.reader
import ageline.datasets.sources, ageline.training.dldl.predict
assert get_state() == before
"""
    run_command(tmp_path, sys.executable, "-P", "-c", script, DO_NOT_TRACK=None)
