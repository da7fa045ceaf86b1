"""The metadata of a saved aging model, and the request to age one face."""

from typing import NamedTuple

from ...schemas.build_settings import FaceSettings
from ...schemas.methods.aging import AgingSettings
from ..model_io import ModelMetadata

STUDENT_WEIGHTS_KEY = "student"
POLICY_WEIGHTS_KEY = "policy"  # Present only if there were clips to train the policy on.


class AgingMetadata(ModelMetadata):
    faces: FaceSettings
    settings: AgingSettings
    ages: tuple[float, float]
    """The minimum and maximum age that the model supports."""
    gallery: str
    """A hash of the gallery's photos."""


class AgingRequest(NamedTuple):
    age: float
    target_age: float
    gender: str | None = None
    population: str | None = None

    def clamp_ages(self, age_range: tuple[float, float]) -> AgingRequest:
        """Return a copy with both ages clamped to `age_range`.

        Outside the gallery's range, both age groups would hold the same faces, and their difference would be noise.
        """
        min_age, max_age = age_range
        return self._replace(
            age=min(max(self.age, min_age), max_age), target_age=min(max(self.target_age, min_age), max_age)
        )

    @property
    def age_gap_years(self) -> float:
        return self.target_age - self.age
