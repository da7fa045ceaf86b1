"""Draws synthetic cartoon faces. With age, the face lengthens, the eyes narrow, wrinkles darken and the hair grays."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from ..faces.geometry import transform_points

CANVAS_PX = 256


@dataclass(frozen=True)
class SyntheticPerson:
    seed: int
    is_female: bool

    def draw_portrait(self, age: float) -> tuple[np.ndarray, np.ndarray]:
        """Return an RGBA image of the person at `age`, with a transparent background, and its five landmarks."""
        rng = np.random.default_rng(self.seed)
        growth = min(age / 20, 1)  # From 0 at birth to 1 at age 20.
        aging = float(np.clip((age - 25) / 55, 0, 1))  # From 0 at age 25 to 1 at age 80.
        skin_tone = rng.uniform()
        skin_color = (1 - skin_tone) * np.array([250, 215, 190]) + skin_tone * np.array([115, 75, 55])
        skin_color += rng.uniform(-10, 5, 3)
        hair_color = (1 - aging) * rng.uniform(0.1, 1) * np.array([170, 115, rng.uniform(30, 80)])
        hair_color += aging * np.array([215, 215, 215])
        half_width = rng.uniform(56, 68) + 5 * (1 - growth)
        half_height = 68 + growth * rng.uniform(10, 20)
        eye_x = rng.uniform(23, 29)
        eye_y = 124 - 9 * growth
        nose_y = eye_y + 18 + growth * rng.uniform(8, 15)
        mouth_x = rng.uniform(16, 23) + 3 * growth
        mouth_y = nose_y + 20 + growth * rng.uniform(4, 10)
        image = np.zeros((CANVAS_PX, CANVAS_PX, 4), np.uint8)

        def draw_ellipse(
            x: float,
            y: float,
            radius_x: float,
            radius_y: float,
            color: Any,
            arc_degrees: tuple[int, int] = (0, 360),
            thickness: int = -1,
        ) -> None:
            """Draw at `x` from the image's vertical center line. A `thickness` of -1 fills the ellipse."""
            # OpenCV takes fixed-point coordinates, here with 4 fractional bits.
            center = (round(16 * (128 + x)), round(16 * y))
            radii = (round(16 * radius_x), round(16 * radius_y))
            cv2.ellipse(image, center, radii, 0, *arc_degrees, (*map(float, color), 255), thickness, cv2.LINE_AA, 4)

        # Shoulders, hair, face and bangs.
        draw_ellipse(0, 268, 60 + 35 * growth, 62, rng.uniform(30, 230, 3))
        hair_y = 135 if self.is_female else 100
        draw_ellipse(0, hair_y, half_width + 11, half_height + (18 if self.is_female else -14), hair_color)
        draw_ellipse(0, 128, half_width, half_height, skin_color)
        draw_ellipse(rng.uniform(-15, 15), 138 - half_height, half_width * 0.75, 22 - 13 * aging, hair_color)

        # Forehead wrinkles, then each side's eye, brow, under-eye wrinkle and nasolabial fold.
        wrinkle_color = skin_color * (1 - 0.5 * aging)
        iris_color = rng.uniform(20, 140, 3)
        brow_thickness = int(rng.integers(2, 6))
        for index in range(3):
            draw_ellipse(0, eye_y - 20 - 7 * index, 34 - 3 * index, 5, wrinkle_color, (200, 340), 1)
        eye_radius_y = 9 - 2.5 * growth - 2 * aging
        for sign in (-1, 1):
            x = sign * eye_x
            draw_ellipse(x, eye_y, 12, eye_radius_y, (245, 245, 245))
            draw_ellipse(x, eye_y, eye_radius_y * 0.85, eye_radius_y * 0.85, iris_color)
            draw_ellipse(x, eye_y, 2.5, 2.5, (10, 10, 10))
            draw_ellipse(x, eye_y - 10, 15, 6, hair_color * 0.7, (205, 335), brow_thickness)
            draw_ellipse(x, eye_y + 5, 13, 8, wrinkle_color, (25, 155), 1)
            fold_arc_degrees = (285, 375) if sign > 0 else (165, 255)
            draw_ellipse(sign * 10, mouth_y, mouth_x - 2, mouth_y - nose_y, wrinkle_color, fold_arc_degrees, 2)

        # Nose, mouth and freckles.
        draw_ellipse(0, nose_y - 3, 6 + 4 * growth + 2 * aging, 6, skin_color * 0.65, (0, 180), 2)
        draw_ellipse(0, mouth_y, mouth_x, rng.uniform(5, 11) - 3 * aging, (rng.uniform(130, 200), 60, 70), (0, 180))
        for x, y in rng.uniform((-42, 105), (42, 170), (8, 2)):
            draw_ellipse(x, y, 1.6, 1.6, skin_color * 0.6)
        landmarks = [(-eye_x, eye_y), (eye_x, eye_y), (0, nose_y), (-mouth_x, mouth_y), (mouth_x, mouth_y)]
        return image, np.add(landmarks, (128, 0))


def composite_portrait(
    portrait: tuple[np.ndarray, np.ndarray],
    background: np.ndarray,
    rotation_degrees: float,
    scale: float,
    shift_xy: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the RGB image of `portrait` over `background`, and the transformed landmarks.

    The portrait is rotated counterclockwise, scaled, and placed at `shift_xy` from the center of `background`.
    """
    image, landmarks = portrait
    height, width = background.shape[:2]
    transform = cv2.getRotationMatrix2D((128, 128), rotation_degrees, scale)
    transform[:, 2] += np.add(shift_xy, (width / 2 - 128, height / 2 - 128))
    foreground = cv2.warpAffine(image, transform, (width, height)).astype(np.float32)
    pixels = foreground[..., :3] + background * (1 - foreground[..., 3:] / 255)
    return pixels.clip(0, 255).astype(np.uint8), transform_points(transform, landmarks)


def render_synthetic_photo(
    person: SyntheticPerson, age: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return an RGB photo with a random background, pose and lighting, and its landmarks.

    The apparent age varies around `age`, with a standard deviation of 5%.
    """
    background = cv2.resize(rng.uniform(60, 240, (2, 2, 3)), (240, 280))
    portrait = person.draw_portrait(max(0, age * rng.normal(1, 0.05)))
    pixels, landmarks = composite_portrait(
        portrait, background, rng.uniform(-14, 14), rng.uniform(0.8, 1.05), rng.uniform(-10, 10, 2)
    )
    illumination = cv2.resize(rng.uniform(0.6, 1.15, (12, 10)), (240, 280), interpolation=cv2.INTER_CUBIC)
    return (pixels * illumination[..., None]).clip(0, 255).astype(np.uint8), landmarks
