"""One row of an `interviews` table, and the age label that is derived from it."""

from dataclasses import dataclass
from typing import Any

from ...schemas.record import AgeBasis, Gender, Hint, Label
from ..file_io import FileSlice


@dataclass(kw_only=True)
class Interview:
    """A table row. One of `video`, `url` and `query` is set, unless the row names only a file that is missing."""

    person: str
    gender: Gender | None
    population: str | None
    birth_year: int
    year: int | None
    video: FileSlice | None
    url: str | None
    query: str | None
    sha256: str | None
    section_s: tuple[float, float]
    hint: Hint
    references: dict[str, FileSlice | None]
    """Maps each reference photo's path or URL to its local file, or to None if there is no such file."""

    def create_label(self, year: int, basis: AgeBasis) -> Label:
        return create_video_label(
            self.birth_year, year, basis, person=self.person, gender=self.gender, population=self.population
        )


def create_video_label(birth_year: int, year: int, basis: AgeBasis, **person_fields: Any) -> Label:
    """Return the validated label for a video from `year`. `person_fields` are further fields of `Label`.

    The age range includes the year before, because the video may precede that year's birthday. If `basis` is
    "upload_date", the age is only an upper bound, because a video may be any number of years older than its upload.
    """
    age = float(year - birth_year)
    is_recording_year = basis != "upload_date"
    label = Label(
        age=age if is_recording_year else None,
        age_min=max(age - 1, 0.0) if is_recording_year else 0.0,
        age_max=age,
        age_basis=basis,
        birth_year=birth_year,
        interview_year=year if is_recording_year else None,
        **person_fields,
    )
    label.check_age()
    return label
