import math

import pytest

from ageline.datasets.acquisition.clip_resolver import extract_recording_year
from ageline.datasets.download.videos import VideoListing
from ageline.datasets.tables.dates import parse_seconds, parse_year
from ageline.schemas.errors import AgelineError
from ageline.schemas.reasons import Rejected
from support.files import collect_test_source, write_files
from support.paths import REPOSITORY_ROOT

HEADER = "person,birth_year,interview_year,file,url,query,start,end,reference,sha256\n"


def collect_interviews(workspace, table):
    return collect_test_source(
        workspace, "interviews", write_files(workspace.root / "set", {"t.csv": table, "v/a.mp4": "a", "r.jpg": "r"})
    )


@pytest.mark.parametrize(
    "cell",
    [
        *("1961", "1961.0", "1961,0", "1,961", "19610804", "1961-08-04", "1961-08", "4/8/1961", "04.08.1961"),
        *("Aug 4, 1961", "4 août 1961", "1961年8月4日", "1961-08-04T19:24:00-1000", "1961-08-04 20:10:00+2000"),
    ],
)
def test_year_is_parsed_from_any_date_format(cell):
    assert parse_year(cell, "it") == 1961


@pytest.mark.parametrize(
    ("cell", "message"),
    [("4/8/61", "four digits"), ("61", "four digits"), ("22497", "day number")]
    + [(cell, "exact year") for cell in ("1960s", "c. 1961", "1961?", "1961-1962", "1961/62")],
)
def test_ambiguous_year_is_rejected(cell, message):
    with pytest.raises(Rejected, match=message):
        parse_year(cell, "it")


@pytest.mark.parametrize("cell", ["75.5", "75,5", "1:15.5", "00:01:15,500", "75.5 s", "1m15.5s"])
def test_seconds_are_parsed_from_any_time_format(cell):
    assert parse_seconds(cell, "it") == 75.5


def test_ambiguous_thousands_comma_is_rejected():
    with pytest.raises(Rejected, match="thousands"):
        parse_seconds("1,200", "it")


def test_control_characters_in_names_are_ignored(workspace):
    names = ("A B", "A B\0", "\x1b[32mA B\x1b[0m")
    listing = collect_interviews(
        workspace, HEADER + "".join(f"{name},1960,1985,,,q{index},,,\n" for index, name in enumerate(names))
    )
    assert [video.label.person for video in listing.videos] == ["A B"] * 3


def test_file_takes_precedence_over_url_and_url_over_query(workspace):
    rows = ("v\\a.mp4,http://h.invalid/a,q", "gone.mp4,http://h.invalid/b,q", "gone2.mp4,,q", "http://h.invalid/c,,")
    listing = collect_interviews(workspace, HEADER + "".join(f"A,1960,1985,{row},,,r.jpg; gone.jpg\n" for row in rows))
    assert [(bool(video.label.video), video.label.url, video.label.query) for video in listing.videos] == [
        (True, None, None),
        (False, "http://h.invalid/b", None),
        (False, None, "q"),
        (False, "http://h.invalid/c", None),
    ]
    first_interview = listing.videos[0].label
    assert {name: bool(photo) for name, photo in first_interview.references.items()} == {
        "r.jpg": True,
        "gone.jpg": False,
    }
    assert first_interview.section_s == (0, math.inf)


def test_column_synonyms_and_separators_give_same_rows(workspace):
    expected = collect_interviews(workspace, HEADER + "A,1960,1985,v/a.mp4,,,65,90,,\n").videos
    variant_table = (
        "My videos\n\nName;Date of birth;Interview date;Video;Start (s);End\nA;31.12.1960;1/1/1985;v/a.mp4;1:05;1:30\n"
    )
    assert collect_interviews(workspace, variant_table).videos == expected != []


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("A,1960,,v/a.mp4", "no_year"),
        ("A,,1985,v/a.mp4", "no_year"),
        ("A,1985,1960,v/a.mp4", "impossible_age"),
        (",1960,1985,v/a.mp4", "bad_label"),
        ("A,1960,1985,gone.mp4", "missing_file"),
        ("A,1960,1985,,file:///etc/hosts", "bad_label"),
        ("A,1960,1985,v/a.mp4,,,9,3", "bad_label"),
        ("A,1960,1985,v/a.mp4,,,soon", "bad_label"),
        ("A,1960,1985,v/a.mp4,,,,,,abc", "bad_label"),
    ],
)
def test_bad_row_reports_line_number(workspace, row, reason):
    (reject,) = collect_interviews(workspace, HEADER + row).rejects
    assert (reject.reason, reject.detail[:7]) == (reason, "line 2:")


def test_table_without_file_url_or_query_is_error(workspace):
    with pytest.raises(AgelineError, match="no column named 'file'"):
        collect_interviews(workspace, "person,birth_year\nA,1960\n")


@pytest.mark.parametrize(
    ("title", "description", "expected_year"),
    [
        ("Interview (1985)", "Her book came out in 1990.", 1985),
        ("Interview, 1920x1080", "Broadcast 1985-03-02. She was born in 1960. © 2020, https://h.invalid/2019/x", 1985),
        ("1985 and 2010 compared", "1985", None),
        ("Interview", "Prizes in 1985 and 1990", None),
        ("The 1980s", "Senator 1985-1990", None),
        ("Her plan for 2030", "", None),
    ],
)
def test_search_result_is_dated_only_by_single_year(title, description, expected_year):
    search_result = VideoListing("", title, description, uploaded=2020)
    assert extract_recording_year(search_result, birth_year=1960) == expected_year


def test_roster_lists_100_diverse_adults(workspace):
    listing = collect_test_source(workspace, "interviews", REPOSITORY_ROOT / "cli/roster.csv")
    rows = [video.label for video in listing.videos]
    assert (listing.input_count, len({row.person for row in rows})) == (100, 100)
    assert all(row.person in row.query and str(row.year) in row.query for row in rows)
    assert min(row.year - row.birth_year - 1 for row in rows) >= 18
    assert {(row.year - row.birth_year) // 10 for row in rows} >= set(range(2, 9))
    assert 40 <= sum(row.gender == "female" for row in rows) <= 60


@pytest.mark.parametrize("person", ["", "NA", "na", "NAN"])
def test_row_with_missing_person_is_rejected(workspace, person):
    rows = f"Person A,1960,2010,v/a.mp4\n{person},1970,2011,,,an interview\n"
    listing = collect_interviews(workspace, HEADER + rows)
    assert [video.label.person for video in listing.videos] == ["Person A"]
    assert [reject.reason for reject in listing.rejects] == ["bad_label"]
    assert not listing.inputs_without_file
