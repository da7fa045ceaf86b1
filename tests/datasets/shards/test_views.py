import cv2
import numpy as np
import pytest

from ageline.datasets.faces.crop import decode_crop, decode_standard_view, encode_crop
from ageline.datasets.file_io import FileSlice
from ageline.datasets.hashing import hash_bytes
from ageline.datasets.shards.views import Viewer
from ageline.schemas.build_settings import CropSettings
from support.photos import load_astronaut_image

CROP_SETTINGS = CropSettings()
JPEG = encode_crop(np.asarray(load_astronaut_image().resize((224, 224))), CROP_SETTINGS)


def measure_error(pixels, expected):
    return np.abs(pixels.astype(int) - expected).mean()


def test_standard_view_matches_face_network_input():
    ((view, flipped_view),) = Viewer.from_standard_window(CROP_SETTINGS).decode_views_with_flips([JPEG])
    assert measure_error(view, decode_standard_view(JPEG, CROP_SETTINGS)) < 0.5
    assert np.array_equal(flipped_view, view[:, ::-1])


@pytest.mark.parametrize("size_px", [32, 56, 100, 224, 299])
def test_whole_view_covers_crop_at_any_size(size_px):
    expected = cv2.resize(decode_crop(JPEG), (size_px, size_px), interpolation=cv2.INTER_AREA)
    view = Viewer.whole(CROP_SETTINGS, size_px).decode_views_with_flips([JPEG])[0, 0]
    assert measure_error(view, expected) < measure_error(np.roll(view, 1, axis=0), expected) * 0.75


def test_augmentation_depends_on_seed_and_strength(tmp_path):
    (tmp_path / "a").write_bytes(JPEG)
    viewer = Viewer.whole(CROP_SETTINGS, 112)
    crops = [FileSlice(str(tmp_path / "a"), 0, len(JPEG), hash_bytes(JPEG))] * 60

    def augment_crops(seed, strength):
        return viewer.augmented(crops, np.random.default_rng(seed), strength)

    reference_views = viewer.decode_views_with_flips([JPEG])[0]
    weak_errors, strong_errors = (
        np.array(
            [[measure_error(view, reference) for reference in reference_views] for view in augment_crops(0, strength)]
        )
        for strength in (0, 1)
    )
    assert weak_errors.min(axis=1).max() < 0.5 < 3 < strong_errors.min(axis=1).min()
    assert 20 < weak_errors.argmin(axis=1).sum() < 40
    assert np.array_equal(augment_crops(1, 1), augment_crops(1, 1))
    assert not np.array_equal(augment_crops(1, 1), augment_crops(2, 1))
