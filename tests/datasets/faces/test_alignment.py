"""Face detection and alignment, from encoded image to crop, tested with the real detector."""

import numpy as np
import pytest
import skimage.data
from PIL import ExifTags, Image, ImageFilter

from ageline.datasets.faces.crop import crop_face, decode_crop
from ageline.datasets.faces.geometry import transform_points
from ageline.datasets.faces.quality import find_quality_violation, measure_face
from ageline.datasets.image import Photo
from ageline.datasets.video.decoder import read_frames
from ageline.schemas.build_settings import CleanSettings, CropSettings
from ageline.schemas.reasons import Rejected
from ageline.schemas.record import Hint
from support.paths import REAL_DATA_DIRECTORY, needs_real_data
from support.photos import (
    ASTRONAUT_EYES_XY,
    decode_pil_image,
    encode_pil_image,
    load_astronaut_image,
    load_fgnet_photos,
)
from support.videos import create_file_slice

HEAD_BOX_XYXY = (140, 20, 310, 210)
EYES_XY = np.reshape(ASTRONAUT_EYES_XY, (2, 2))
# The transposition that converts an upright image to the stored pixels, for each EXIF orientation.
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def find_default_violation(measurements):
    return find_quality_violation(measurements, CleanSettings())


def align_photo(backend, data, **hint):
    photo = Photo(data)
    face = backend.find_labeled_face(photo, Hint(**hint))
    crop = crop_face(photo, face, CropSettings())
    return face, crop, measure_face(photo, face, crop.transform, crop.view, CropSettings())


def measure_astronaut_similarity(backend, crop):
    embedding, reference_embedding = backend.compute_embeddings(
        np.stack([crop.view, align_photo(backend, encode_pil_image(load_astronaut_image(), "PNG"))[1].view])
    )
    return embedding @ reference_embedding


def render_scene(size, *placements):
    """Return a gray JPEG of `size` with the astronaut's head at each (left, top, scale) in `placements`."""
    canvas = Image.new("RGB", size, "grey")
    head = load_astronaut_image().crop(HEAD_BOX_XYXY)
    for left, top, scale in placements:
        canvas.paste(head.resize((round(head.width * scale), round(head.height * scale))), (left, top))
    return encode_pil_image(canvas, quality=95)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(backend, image_format, orientation):
    upright = load_astronaut_image().crop((0, 0, 400, 300))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = upright.transpose(TRANSPOSE_BY_ORIENTATION[orientation]) if orientation > 1 else upright
    options = {"enc_params": {"preset": "ultrafast"}} if image_format == "HEIF" else {}
    face, _, measurements = align_photo(backend, encode_pil_image(stored, image_format, exif=exif.tobytes(), **options))
    assert (measurements.width, measurements.height) == (400, 300)
    assert np.abs(face.landmarks[:2] - EYES_XY).max() < 5


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [
        ("L", "JPEG"),
        ("CMYK", "JPEG"),
        ("RGBA", "PNG"),
        ("LA", "PNG"),
        ("P", "GIF"),
        ("I;16", "PNG"),
        ("I;16", "TIFF"),
        ("RGB", "BMP"),
    ],
)
def test_every_color_mode_gives_same_face(backend, mode, image_format):
    if mode == "I;16":
        image = Image.fromarray(np.asarray(load_astronaut_image().convert("L")).astype(np.uint16) * 257)
    else:
        image = load_astronaut_image().convert(mode)
    _, crop, _ = align_photo(backend, encode_pil_image(image, image_format))
    assert measure_astronaut_similarity(backend, crop) > 0.8


def test_transparent_pixels_become_white():
    assert Photo(encode_pil_image(Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "PNG")).get_pixels().min() == 255


@pytest.mark.parametrize("side_length", [64, 128, 200, 1000])
def test_face_filling_image_is_detected(backend, side_length):
    face, crop, measurements = align_photo(
        backend, encode_pil_image(load_astronaut_image().crop((180, 80, 270, 170)).resize((side_length, side_length)))
    )
    assert np.abs(face.landmarks[:2] * 90 / side_length + (180, 80) - EYES_XY).max() < 6
    assert measurements.padded_share > 0.3
    assert find_default_violation(measurements) is None
    assert decode_crop(crop.jpeg)[:8, :8].max() < 5


def test_small_face_in_large_photo_is_detected(backend):
    face, crop, _ = align_photo(backend, render_scene((4000, 3000), (3100, 2200, 0.6)))
    assert np.abs(face.landmarks[:2] - ((EYES_XY - HEAD_BOX_XYXY[:2]) * 0.6 + (3100, 2200))).max() < 4
    assert measure_astronaut_similarity(backend, crop) > 0.8


def test_all_30_px_faces_of_group_are_detected(backend):
    placements = [(100 + 150 * column, 100 + 200 * row, 0.3) for column in range(7) for row in range(3)]
    assert len(backend.find_all_faces(Photo(render_scene((1280, 720), *placements)), Hint())) == len(placements)


def test_two_prominent_faces_require_hint(backend):
    data = render_scene((640, 300), (40, 40, 1), (400, 60, 0.8))
    with pytest.raises(Rejected, match="several_faces"):
        align_photo(backend, data)
    assert align_photo(backend, data, box_xyxy=(420, 90, 520, 200))[0].box_xyxy[0] > 400
    left_face = backend.find_all_faces(Photo(data), Hint())[0]
    assert align_photo(backend, data, landmarks_xy=tuple(left_face.landmarks.ravel()))[0].box_xyxy[2] < 220


@pytest.mark.parametrize("scale", [1, 1.5, 2.5, 4, 6])
def test_secondary_face_is_detected_when_both_are_small(backend, scale):
    with pytest.raises(Rejected, match="several_faces"):
        align_photo(backend, render_scene((4000, 3000), (300, 900, scale), (2500, 1200, 0.6 * scale)))
    assert (
        align_photo(backend, render_scene((4000, 3000), (300, 900, scale), (2500, 1200, 0.4 * scale)))[0].box_xyxy[2]
        < 2000
    )


def test_background_face_is_ignored(backend):
    assert align_photo(backend, render_scene((640, 400), (40, 40, 1.5), (500, 60, 0.4)))[0].box_xyxy[2] < 320


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "unreadable"),
        (b"<html>", "unreadable"),
        (encode_pil_image(load_astronaut_image())[:9000], "unreadable"),
        (encode_pil_image(Image.new("1", (20000, 20000)), "PNG"), "too_large"),
        (encode_pil_image(Image.new("RGB", (1, 1))), "no_face"),
        (encode_pil_image(Image.new("RGB", (3000, 2))), "no_face"),
        (encode_pil_image(load_astronaut_image().crop((0, 260, 512, 512))), "no_face"),
    ],
    ids=range(7),
)
def test_bad_file_gets_expected_reason(backend, data, reason):
    with pytest.raises(Rejected) as exception_info:
        align_photo(backend, data)
    assert exception_info.value.reason == reason


@pytest.mark.parametrize(
    ("image", "reason"),
    [
        (load_astronaut_image().filter(ImageFilter.GaussianBlur(6)), "blurred"),
        (load_astronaut_image().resize((100, 100)), "too_small"),
        (load_astronaut_image().crop((0, 0, 512, 142)), "cut_off"),
        (load_astronaut_image().point(lambda value: value // 16), "underexposed"),
    ],
    ids=range(4),
)
def test_low_quality_face_violates_expected_rule(backend, image, reason):
    assert find_default_violation(align_photo(backend, encode_pil_image(image))[2]).reason == reason


def test_dim_photo_is_not_classified_as_blurred(backend):
    data = encode_pil_image(load_astronaut_image().point(lambda value: value // 4))
    assert find_default_violation(align_photo(backend, data)[2]) is None


def test_crop_matches_recorded_transform_and_has_no_exif(backend):
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = "A camera"
    _, crop, measurements = align_photo(backend, encode_pil_image(load_astronaut_image(), exif=exif))
    redetected_face = backend.find_labeled_face(Photo(crop.jpeg), Hint())
    expected = transform_points(
        np.reshape(measurements.transform, (2, 3)), np.reshape(measurements.landmarks_xy, (5, 2))
    )
    assert np.abs(redetected_face.landmarks - expected).max() < 6
    assert decode_pil_image(crop.jpeg).size == (224, 224)
    assert not decode_pil_image(crop.jpeg).getexif()


@pytest.mark.parametrize("degrees", [45, 90, 135, 180, 270])
@pytest.mark.parametrize("has_box", [False, True])
def test_rotated_photo_gives_upright_crop(backend, degrees, has_box):
    image = load_astronaut_image().crop((104, 0, 344, 240)).rotate(degrees, Image.Resampling.BICUBIC)
    face, crop, _ = align_photo(
        backend, encode_pil_image(image, "PNG"), box_xyxy=(65, 65, 175, 175) if has_box else None
    )
    assert abs((face.roll_degrees + degrees + 180) % 360 - 180) < 8
    assert measure_astronaut_similarity(backend, crop) > 0.9


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_every_face_of_rotated_group_is_found(backend, degrees):
    image = decode_pil_image(render_scene((640, 300), (20, 40, 1), (230, 60, 0.9), (440, 60, 0.8))).rotate(
        degrees, expand=True
    )
    assert len(backend.find_all_faces(Photo(encode_pil_image(image)), Hint())) == 3


@needs_real_data
def test_rotated_real_photos_match_their_originals(backend):
    for data in list(load_fgnet_photos().values())[::60]:
        photos = [
            encode_pil_image(decode_pil_image(data).rotate(degrees, expand=True), quality=95)
            for degrees in (0, 90, 180, 270)
        ]
        embeddings = backend.compute_embeddings(np.stack([align_photo(backend, photo)[1].view for photo in photos]))
        assert (embeddings @ embeddings[0]).min() > 0.85


@pytest.mark.parametrize("image", [skimage.data.stereo_motorcycle()[0], skimage.data.chelsea()], ids=["lamp", "cat"])
def test_non_human_detection_is_no_face(backend, image):
    with pytest.raises(Rejected, match="no_face"):
        align_photo(backend, encode_pil_image(Image.fromarray(image), quality=95))


@needs_real_data
def test_dog_is_no_face(backend):
    frames = read_frames(create_file_slice(REAL_DATA_DIRECTORY / "tvsum/video/kLxoNp-UchI.mp4"), 41.4, 41.9)
    photos = [
        Photo(encode_pil_image(Image.fromarray(frame.get_pixels()).resize((398, 224)), quality=95)) for frame in frames
    ]
    assert any(backend.detector.detect_faces(photo, np.array([0, 0, 398, 224]), 0.4, "") for photo in photos)
    assert not any(backend.find_all_faces(photo, Hint()) for photo in photos)
