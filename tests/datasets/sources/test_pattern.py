import pytest

from ageline.schemas.errors import AgelineError
from support.files import collect_test_source, write_files


def collect_with_pattern(workspace, pattern, photo_path):
    source_directory = write_files(workspace.root / "set", {photo_path: "a"})
    return collect_test_source(workspace, "pattern", source_directory, pattern=pattern)


@pytest.mark.parametrize(
    ("pattern", "photo_path", "expected"),
    [
        ("{age}/*", "all/25/1.jpg", (25, 25, None)),
        ("{age}/*.jpg", "25-32/1.PNG", (25, 32, None)),
        ("{person}_{age}", "p_01_25.jpg", (25, 25, "p 01")),
        ("age_{age}*", "age_25-32_ann.jpg", (25, 32, None)),
        ("age-{age}*", "age-2.5_ann.jpg", (2.5, 2.5, None)),
        ("{age}-*", "25-32.jpg", (25, 25, None)),
        ("{age}_{person}_#", "54_Édith_Piaf_0006.jpg", (54, 54, "Édith Piaf")),
        ("{person}\\{birth}_{taken}", "Ann/1990-08-04_2020.jpg", (29, 30, "Ann")),
        (r"(?P<age>\d+)y", "7Y.jpg", (7, 7, None)),
    ],
)
def test_pattern_matches_path_suffix(workspace, pattern, photo_path, expected):
    label = collect_with_pattern(workspace, pattern, photo_path).photos[0].label
    assert (label.age_min, label.age_max, label.person) == expected


def test_ambiguous_pattern_match_is_rejected(workspace):
    assert "more than one way" in collect_with_pattern(workspace, "*_{age}_*", "img_001_25_3.jpg").rejects[0].detail


@pytest.mark.parametrize(
    ("pattern", "message"), [("{aeg}/*", "did you mean 'age'"), ("{age}_{age}", "is invalid"), (None, "--pattern")]
)
def test_invalid_pattern_is_reported(workspace, pattern, message):
    with pytest.raises(AgelineError, match=message):
        collect_with_pattern(workspace, pattern, "1_1.jpg")
