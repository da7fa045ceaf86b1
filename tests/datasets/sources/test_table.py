import gzip
import io
import random
from datetime import date, time, timedelta

import openpyxl
import pandas as pd
import pytest

from ageline.datasets.person_names import get_fuzzy_identity_key
from ageline.datasets.tables.labels import parse_age
from ageline.schemas.errors import AgelineError
from ageline.schemas.reasons import Rejected
from support.files import collect_test_source, write_files
from support.paths import REAL_DATA_DIRECTORY, needs_real_data

LABEL_DATAFRAME = pd.DataFrame({"File": ["a.jpg", "in/é b.jpg"], "AGE": ["30.5", "25-32"], "person": [7, None]})


def read_table(workspace, text, name="labels.csv", kind="table", **settings):
    path = write_files(workspace.root / "set", {name: text, "a.jpg": "a", "in/é b.jpg": "b"})
    return collect_test_source(workspace, kind, path / name, **settings)


def encode_workbook(**sheets):
    workbook = openpyxl.Workbook()
    buffer = io.BytesIO()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(buffer)
    return buffer.getvalue()


def list_ages(listing):
    assert listing.rejects == []
    return [(record.label.age_min, record.label.age, record.label.age_max) for record in listing.photos]


@pytest.mark.parametrize(
    "text",
    [
        "file,age,gender\na.jpg,30.5,female\nin/é b.jpg,25-32,\n",
        "\ufeffFile;AGE;Gender\r\na.jpg;30,5;F\r\nin\\é b.jpg;25 – 32;n/a\r\n",
        "file\tage\tsex\ra.jpg\t30.5\tWoman\rin/é b.jpg\t(25, 32)\t\r",
        "Our faces, 2026\n\n file | Age (years) | gender \n\n./a.jpg | 30.5 years | f\n||\nin/é b.jpg | 25 to 32 |\n",
        'file age gender\na.jpg 30.5 f\n"in/é b.jpg" 25-32 -\n',
        "Image,Age min,Age max,Sex\nC:\\Users\\me\\a.jpg,30.5,30.5,f\n\\\\nas\\in\\é b.jpg,25,32,\n",
        'file\tage\tgender\r\na.jpg\t30.5\tf\r\nin/é b.jpg\t="25-32"\t\r\n'.encode("utf-16"),
        'sep=,\n,notes,gender,age,file_name\n0,"one, two",f,"30,5",A.JPG\n1,"x\ny",,[25;32],IN/e\u0301 b.jpg\n',
    ],
)
def test_table_variants_give_same_rows(workspace, text):
    listing = read_table(workspace, text)
    rows = [
        (record.blob.read(), record.label.age_min, record.label.age_max, record.label.gender)
        for record in listing.photos
    ]
    assert (rows, listing.rejects) == ([(b"a", 30.5, 30.5, "female"), (b"b", 25, 32, None)], [])


@pytest.mark.parametrize(
    ("row", "reason", "detail"),
    [
        ("a.jpg,,,", "bad_label", "line 2: the age is empty"),
        ("a.jpg,2014,,", "impossible_age", "2014 is not within"),
        ('a.jpg,"(25, 23)",,', "impossible_age", "is greater than age_max"),
        ("a.jpg,30,1,", "bad_label", "codes differ"),
        ("a.jpg,30,,1 2 3", "bad_label", "must be 10 numbers"),
        ("a.jpg,30,,.3 .4 .7 .4 .5 .6 .3 .8 .7 .8", "bad_label", "in pixels"),
        ("a.jpg,30,Ann,f,,x", "bad_label", "more cells than the header"),
        ("gone.jpg,30,,", "missing_file", "no such file"),
    ],
)
def test_bad_row_is_rejected_with_cause(workspace, row, reason, detail):
    (reject,) = read_table(workspace, f"file,age,gender,landmarks\n{row}\n").rejects
    assert reject.reason == reason
    assert detail in reject.detail


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,years\na.jpg,3\n", "no column named 'age'"),
        ("file,age,Age\na.jpg,3,4\n", "two columns are named 'age'"),
        ('file,age\n"a.jpg,3\nb.jpg,4\n', "line 2: a quote is never closed"),
        ("file,Age (mo)\na.jpg,3\n", "must be in years"),
        ("file,Age group\na.jpg,3\n", "cell B2 .* may be a code"),
        ("a.jpg,3\n", "Add a header line"),
        ("file,Age (months)\na.jpg,3\n", "must be in years"),
        (
            "Title\nfile,age\na.jpg,3\nb.jpg,03-Sep\nc.jpg,Okt 19\n",
            r"cell B4 .*'03-Sep' is a date; a spreadsheet.* 1 more",
        ),
        ("file,dob,date\na.jpg,01/02/2000,2020-01-15\n", "cell B2 .* could have its day or its month first.*--dates"),
        ("file,age\né.jpg,3\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_unreadable_table_reports_cause(workspace, text, message):
    with pytest.raises(AgelineError, match=message):
        read_table(workspace, text)


@pytest.mark.parametrize(
    ("cell", "expected_range"),
    [
        *(("60+", (60, 120)), ("more than 70", (70, 120)), ("70 and over", (70, 120)), ("7-7", (7, 7)), ("0", (0, 0))),
        *(("under 18", (0, 18)), ("20s", (20, 29)), ("18 months", (1.5, 1.5)), ("２５", (25, 25)), ("'3-9", (3, 9))),
    ],
)
def test_age_ranges_are_preserved(cell, expected_range):
    label = parse_age(cell)
    assert (label.age_min, label.age_max) == expected_range


@pytest.mark.parametrize("cell", ["nan", "inf", "1e3", "thirty", "3 4", "1/2/2020"])
def test_ambiguous_age_is_not_parsed(cell):
    with pytest.raises(Rejected):
        parse_age(cell)


def test_identity_key_is_global_for_names_and_per_source_for_ids():
    expected_key = get_fuzzy_identity_key("a", "Marie Skłodowska-Curie")
    assert get_fuzzy_identity_key("b", "marie_skłodowska curie") == expected_key
    assert get_fuzzy_identity_key("a", "Édith Piaf") == get_fuzzy_identity_key("b", "EDITH PIAF")
    assert get_fuzzy_identity_key("a", "001") == get_fuzzy_identity_key("a", "1") != get_fuzzy_identity_key("b", "001")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("t.parquet", LABEL_DATAFRAME.to_parquet()),
        ("t.jsonl", LABEL_DATAFRAME.to_json(orient="records", lines=True)),
        ("t.json", LABEL_DATAFRAME.to_json(orient="records", indent=2)),
        ("t.json", LABEL_DATAFRAME.to_json()),
        ("t.json", LABEL_DATAFRAME.set_index("File").to_json(orient="index")),
        ("t.json", f'{{"images": {LABEL_DATAFRAME.to_json(orient="records")}}}'),
        ("t.json", '{"file": ["a.jpg", "in/é b.jpg"], "age": ["3.05e+01", "25-32"], "person": [7]}'),
        ("t.tsv.gz", gzip.compress(LABEL_DATAFRAME.to_csv(sep="\t").encode(), mtime=0)),
        (
            "T.XLSX",
            encode_workbook(
                Notes=[["Ours"]],
                Data=[
                    ["Faces"],
                    [],
                    [None, *LABEL_DATAFRAME],
                    [None, "a.jpg", 30.5, 7],
                    [],
                    [None, "in\\é b.jpg", "25-32"],
                ],
            ),
        ),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_every_table_format_gives_same_rows(workspace, name, data):
    listing = read_table(workspace, data, name)
    assert list_ages(listing) == [(30.5, 30.5, 30.5), (25, None, 32)]
    assert [get_fuzzy_identity_key("s", record.label.person or "") for record in listing.photos] == ["s:7", ""]


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.jsonl", "t.csv.gz", "t.xls", "t.ods"])
@pytest.mark.parametrize("data", [b"", b"file,age\n", encode_workbook()[:999]], ids=["empty", "text", "cut"])
def test_wrong_file_extension_is_reported(workspace, name, data):
    with pytest.raises(AgelineError, match=name):
        read_table(workspace, data, name)


def test_workbook_dates_are_parsed_and_converted_ranges_reported(workspace):
    workbook_bytes = encode_workbook(A=[["file", "born", "taken"], ["a.jpg", date(2000, 2, 1), date(2020, 1, 15)]])
    assert list_ages(read_table(workspace, workbook_bytes, "t.xlsx")) == [(19, 19, 19)]
    with pytest.raises(AgelineError, match=r"cell C2 .* is a date"):
        read_table(workspace, encode_workbook(A=[[None, "file", "age"], [None, "a.jpg", date(2026, 9, 3)]]), "t.xlsx")


def test_ambiguous_workbook_time_is_rejected(workspace):
    rows = [
        ["name", "born", "year", "file", "start"],
        *(["A", 1960, 1985, "a.jpg", start_time] for start_time in (time(0, 1, 5), time(1, 5))),
    ]
    listing = read_table(workspace, encode_workbook(A=rows), "t.xlsx", "interviews")
    assert [video.label.section_s[0] for video in listing.videos] == [65]
    assert "01:05:00 or 0:01:05" in listing.rejects[0].detail


def test_merged_cell_applies_to_each_row(workspace):
    workbook = openpyxl.load_workbook(
        io.BytesIO(encode_workbook(A=[["person", "file", "age"], ["Ann", "a.jpg", 1], [None, "a.jpg", 2]]))
    )
    workbook["A"].merge_cells("A2:A3")
    buffer = io.BytesIO()
    workbook.save(buffer)
    assert [record.label.person for record in read_table(workspace, buffer.getvalue(), "t.xlsx").photos] == [
        "Ann",
        "Ann",
    ]


def test_absolute_path_in_missing_directory_matches_no_other_photo(workspace):
    listing = read_table(workspace, "file,age,Date (a),Date (b)\nC:\\x\\bob\\a.jpg,1\nC:\\x\\in\\é b.jpg,2\n")
    assert ([record.blob.read() for record in listing.photos], listing.rejects[0].reason) == ([b"b"], "missing_file")


def test_multiple_matching_sheets_are_error(workspace):
    workbook_bytes = encode_workbook(Old=[["file", "age"], ["a.jpg", 1]], New=[["file", "age"], ["a.jpg", 2]])
    with pytest.raises(AgelineError, match=r"Old, New.*--sheet"):
        read_table(workspace, workbook_bytes, "t.xlsx")
    assert list_ages(read_table(workspace, workbook_bytes, "t.xlsx", sheet="new")) == [(2, 2, 2)]


def test_custom_columns_codes_and_encoding_are_applied(workspace):
    settings = {"columns": {"file": "in/{Bild}.jpg", "age": "Alter"}, "codes": {"gender": {1: "female"}}}
    table = "Bild;Alter;Gender\né b;30;1.0\né b;30;2\n".encode("cp1252")
    listing = read_table(workspace, table, encoding="cp1252", given={"population": "X"}, **settings)
    assert [(record.blob.read(), record.label.gender, record.label.population) for record in listing.photos] == [
        (b"b", "female", "x")
    ]
    assert "code 2 is not among" in listing.rejects[0].detail


@pytest.mark.parametrize(
    "date_format",
    ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y %H:%M", "%Y%m%d", "%b %d, %Y", "%A, %d %B %Y", "%Y:%m:%d 10:11:12"],
)
def test_date_pair_in_any_format_gives_completed_years(workspace, date_format):
    rng = random.Random(0)
    birth_dates = [date(1950, 1, 1) + timedelta(rng.randrange(9000)) for _ in range(200)]
    date_pairs = [
        (birth_date, birth_date + timedelta(rng.randrange(40) * 365.25 + rng.randrange(-40, 40) + 400))
        for birth_date in birth_dates
    ]
    rows = "".join(
        f'a.jpg,"{birth_date:{date_format}}","{photo_date:{date_format}}"\n' for birth_date, photo_date in date_pairs
    )
    expected = [
        (int(f"{photo_date:%Y%m%d}") - int(f"{birth_date:%Y%m%d}")) // 10000 for birth_date, photo_date in date_pairs
    ]
    assert list_ages(read_table(workspace, "file,Date of birth,Date taken\n" + rows)) == [
        (age,) * 3 for age in expected
    ]


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ("1990,2020", {}, (29, 30, 30)),
        ("1990-08,2020-08-03", {}, (29, 29, 30)),
        ("4 août 1990,3. August 2020", {}, (29, 29, 29)),
        ("1990年8月4日,2020-08-04T00:30:00+02:00", {}, (30, 30, 30)),
        ("1990-08-04 10:00:00+01,2020-08-04", {}, (30, 30, 30)),
        ("01/02/1990,05/06/2020", {}, (30, 30, 30)),
        ("01/02/1990,2020-01-15", {"dates": "day-first"}, (29, 29, 29)),
        ("01/02/1990,2020-01-15", {"dates": "month-first"}, (30, 30, 30)),
    ],
)
def test_partial_dates_give_age_ranges(workspace, row, settings, expected):
    assert list_ages(read_table(workspace, f"file,birth,taken\na.jpg,{row}\n", **settings)) == [expected]


@needs_real_data
def test_fairface_table_resaved_by_excel_is_refused(workspace):
    with pytest.raises(AgelineError, match=r"cell B2 .*'03-Sep'.* 30 more rows"):
        collect_test_source(workspace, "fairface", REAL_DATA_DIRECTORY / "labels/fairface_resaved_by_excel.csv")


@pytest.mark.slow
@needs_real_data
def test_every_wiki_row_has_age_or_reject_reason(workspace):
    listing = collect_test_source(workspace, "imdb_wiki", REAL_DATA_DIRECTORY / "labels/wiki.mat")
    reasons = {reject.reason for reject in listing.rejects if reject.reason != "missing_file"}
    label_reject_count = sum(reject.reason in reasons for reject in listing.rejects)
    assert len(listing.inputs_without_file) + label_reject_count == listing.input_count == 62328
    assert reasons == {"impossible_age", "no_face", "several_faces"}
    first_label = next(iter(listing.inputs_without_file.values())).label  # 17/10000217_1981-05-05_2009.jpg
    assert (first_label.person, first_label.age_min, first_label.age, first_label.birth_year) == (
        "Sami Jauhojärvi",
        27,
        28,
        1981,
    )
