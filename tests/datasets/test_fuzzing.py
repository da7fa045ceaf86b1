"""For any input text, the parsers return a valid value or reject the input."""

import math
import random
from contextlib import suppress

import pytest

from ageline.datasets.sources.collect import collect_inputs
from ageline.datasets.storage.location import open_source_files
from ageline.datasets.tables.dates import DATE_ORDERS, parse_age_from_dates, parse_seconds, parse_year
from ageline.datasets.tables.labels import parse_age, parse_gender, parse_numbers
from ageline.schemas.reasons import Rejected
from ageline.schemas.sources import Source
from support.files import write_files

MUTATION_TOKENS = [
    *"0123456789-–_.,:;/ +()[]'<>\t\n\0eAT",
    *("٣", "３", "²", "½", "İ", "\u200f", "\ud800", "nan", "inf", "1e999", "9" * 30, "9" * 5000, "00", "2003", "1899"),
]
AGES = ["31", "25-32", "(25, 32)", "60+", "more than 70", "under 3", "6 months", "30s", "3.1e+01", "31,5 years"]
DATES = ["2003-01-31", "31.01.2003", "1/2/2003 10:30 PM", "2003:01:31 10:00:00", "20030131", "2003", "May 2003"]
LANDMARKS = ["1 2 3 4 5 6 7 8 9 10", "[(1.5,2),(3,4),(5,6),(7,8),(9,10)]", "1,5;2;3;4;5;6;7;8;9;10"]
FILE_NAME_BY_KIND = {
    "fgnet": "001A02b",
    "utkface": "25_0_1_20170116174525125",
    "agedb": "12083_SomeOne_74_f",
    "all_age_faces": "00001A02",
    "afad": "25/111/638660-0",
    "agfw": "male/age_10_14/pic_0126",
    "cacd": "53_Some_One_0001",
}


def generate_mutations(seeds, count):
    rng = random.Random(0)
    for _ in range(count):
        text = rng.choice(seeds)
        for _ in range(rng.randint(1, 3)):
            index = rng.randint(0, len(text))
            text = text[:index] + rng.choice(["", *MUTATION_TOKENS]) + text[index + rng.randint(0, 2) :]
        yield text


def list_label_ages(label):
    return [label.age_min, label.age_max, label.age or 0]


@pytest.mark.parametrize(
    ("seeds", "parse_values"),
    [
        (AGES, lambda text: list_label_ages(parse_age(text))),
        (DATES, lambda text: list_label_ages(parse_age_from_dates(text, "2020-06-01", lambda _: DATE_ORDERS))),
        (DATES, lambda text: [parse_year(text, "a year") or 0]),
        (["75", "1:15", "0:01:15.5", "1h 2m 3s"], lambda text: [parse_seconds(text, "a time") or 0]),
        (LANDMARKS, lambda text: parse_numbers(text, 10, "landmarks") or ()),
        (["f", "Male"], lambda text: [len(parse_gender(text) or "")]),
    ],
    ids=["ages", "dates", "years", "times", "landmarks", "genders"],
)
def test_random_cell_is_parsed_or_rejected(seeds, parse_values):
    parsed_count = 0
    for text in generate_mutations(seeds, 3000):
        with suppress(Rejected):
            assert all(map(math.isfinite, parse_values(text))), text
            parsed_count += 1
    assert 30 < parsed_count < 2970


@pytest.mark.parametrize("kind", FILE_NAME_BY_KIND)
def test_random_file_name_is_kept_or_rejected(workspace, kind):
    names = {
        "".join(character for character in name if character != "\ud800" and character != "\0")[:200]
        for name in generate_mutations([FILE_NAME_BY_KIND[kind]], 600)
    }
    files = {f"{index}/{name}.jpg": b"photo" for index, name in enumerate(sorted(names)) if "." * 2 not in name}
    source = Source(kind=kind, path=str(write_files(workspace.root / "photos.zip", files)))
    listing = collect_inputs("a", source, open_source_files(source.path, workspace), workspace)
    assert len(listing.photos) + len(listing.rejects) == listing.input_count > 400
    assert listing.photos
    assert all(0 <= record.label.age_min <= record.label.age_max <= 120 for record in listing.photos)
