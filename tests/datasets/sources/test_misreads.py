"""Tests that an ambiguous table or archive is either parsed correctly or refused with an error that names the cause."""

import cProfile
import gzip
import io
import zipfile

import openpyxl
import pytest

from ageline.cli.main import main
from ageline.schemas.errors import AgelineError
from ageline.schemas.params import load_params
from support.annotated import create_eccv16_video, encode_eccv16_h5
from support.files import collect_test_source, write_files

PHOTO_FILES = {f"{name}.jpg": name for name in "abcdef"}


def read_table(workspace, text, name="t.csv", kind="table", **settings):
    source_directory = write_files(workspace.root / "set", PHOTO_FILES | {name: text})
    return collect_test_source(workspace, kind, source_directory / name, **settings)


def list_people(workspace, people, **settings):
    rows = "".join(f"{file_name},30,{person}\n" for file_name, person in zip(PHOTO_FILES, people, strict=False))
    return [record.label.person for record in read_table(workspace, f"file,age,person\n{rows}", **settings).photos]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('file,age,note\na.jpg,30,"short\nb.jpg,31,x\nc.jpg,32,5 ft 2"\nd.jpg,33,x', "lines 2 to 4: a quote"),
        ('file;age;person\na.jpg;30;Ann\nb.jpg;31;"\nc.jpg;32;"\n', "lines 3 to 4: a quote"),
        ('note,file,age\n"x,a.jpg,30\ny",b.jpg,31\n', "lines 2 to 3: a quote"),
        ("file,age,person\na.jpg,30,Ann\nb.jpg,31,〃\n", "cell C3 .* ditto mark"),
        ("file;age\na.jpg;20-29\nb.jpg;46268\n", "cell B3 .* day number"),
        ("file,age,person\na.jpg,30,9.87654E+12\n", "cell C2 .* scientific notation"),
        ("file,dob,date\na.jpg,1900-01-01,2010-05-05\n", "cell B2 .* empty date"),
        ("file,dob,date\na.jpg,30/12/1899,2010-05-05\n", "cell B2 .* empty date"),
        ("file,dob,date\na.jpg,1950,1970:01:01 00:00:00\n", "cell C2 .* empty date"),
        ("file,Age [m]\na.jpg,30\n", "cell B1 .* must be in years"),
        ("file,age (d)\na.jpg,30\n", "cell B1 .* must be in years"),
        ("file,age,person\na.jpg,1,5\nb.jpg,1,5,Ann\n", "cell B3 .* decimal comma"),
        ("file,age,person\na.jpg,1,5,\nb.jpg,3,\n", "cell B2 .* decimal comma"),
        ("file,age,person\na.jpg,30,AB\nb.jpg,30,NA\n", "'NA' of b.jpg could be a name"),
        ('file,age,person,note\na.jpg,30,Ann,"tall\nb.jpg,31\nc.jpg,32"\n', "lines 2 to 4: a quote"),
        ('person,note,file,age\n"Smith, Ann",",a.jpg,1\nBo,",b.jpg,2\n', "lines 2 to 3: a quote"),
        ('file,age,note\na.jpg,30,"tall\nb.jpg,unknown,short"\n', "lines 2 to 3: a quote"),
        ('file,age,person,gender\na.jpg,30,Ann,f\nb.jpg,31,","\n', "cell C3 .* ditto mark"),
        ("file,age,person\na.jpg,30,#REF!\n", "cell C2 .* formula's error"),
        ("file,age,person\na.jpg,30,1.23457E+011\n", "cell C2 .* scientific notation"),
        ("file,dob,date\na.jpg,1904-01-01,2010-05-05\n", "cell B2 .* empty date"),
        ("file,dob,date\na.jpg,1950,1969-12-31 19:00:00\n", "cell C2 .* empty date"),
        *(
            (f"file,Age ({unit})\na.jpg,30\n", "cell B1 .* must be in years")
            for unit in ("Wochen", "jours", "мес", "月")
        ),
        ("file,age\n,(months)\na.jpg,30\n", "cell B2 .* must be in years"),
        ('file,"age\n(months)"\na.jpg,30\n', "cell B2 .* must be in years"),
        ("file,age,age_unit\na.jpg,30,years\nb.jpg,30,months\n", "cell B3 .* must be in years"),
        *(
            (f"file,age,{column_names}\na.jpg,30,5,5,9,9\n", "no known spelling of a box")
            for column_names in (
                *("cx,cy,w,h", "bbox_0,bbox_1,bbox_2,bbox_3", "source_x,source_y,source_w,source_h"),
                *("x_min_px,y_min_px,x_max_px,y_max_px", "width,height,x,y", "face_location"),
                *('"box (cx, cy, w, h)"', '"bbox [top, right, bottom, left]"'),
            )
        ),
        ("file,age,x_center,y_center,w,h\na.jpg,30,5,5,9,9\n", "no known spelling of a box"),
    ],
)
def test_misread_table_is_refused_with_location(workspace, text, message):
    with pytest.raises(AgelineError, match=message):
        read_table(workspace, text)


@pytest.mark.parametrize(
    "text",
    [
        'file,age,note\na.jpg,30,"met in\n1990, in town, twice"\nb.jpg,31,\n',
        'file,age,note\na.jpg,30,"Source:\nhttps://example.org/a, CC BY, 2019"\nb.jpg,31,\n',
        'file,age,note\na.jpg,30,"smiling\nsee b.jpg, same day"\nb.jpg,31,\n',
        'file,age,note,height,weight\na.jpg,30,"one\ntwo",170,60\nb.jpg,31,,,\n',
        'file,age,landmarks\na.jpg,30,"10,20,30,20,\n20,30,12,40,28,40"\nb.jpg,31,\n',
        "file,age,person,note\na.jpg,30,1,\nc.jpg,25,1,hat, glasses\nb.jpg,31,2,\n",
        "file,age,region,gaze_x,gaze_y,width,height\na.jpg,30,north,1,2,640,480\nb.jpg,31,south,1,2,640,480\n",
        "file,Age (at scan),person\na.jpg,30,Day\nb.jpg,31,Mo\n",
        "file,age,person\na.jpg,30,7,\nb.jpg,31,8,\n",
        "file,dob,date\na.jpg,1970-01-01,2000-06-01\nb.jpg,1900,1931\n",
    ],
)
def test_similar_valid_table_is_read(workspace, text):
    assert [record.label.age for record in read_table(workspace, text).photos] == [30, 31]


def test_only_letter_case_and_outer_spaces_merge_names(workspace):
    names = ["Li Na", "Lina", "Hùng", "Hưng", "01", "1"]
    assert list_people(workspace, ["Anna Weiß", "Anna Weiss"]) == ["Anna Weiß", "Anna Weiss"]
    assert list_people(workspace, names) == names
    assert list_people(workspace, ["Lina", " LINA ", "Lina"]) == ["Lina"] * 3


def test_names_resembling_missing_values_are_preserved(workspace):
    assert list_people(workspace, ["Nan", "Na", "NA", "NaN", "null", "Unknown"]) == ["Nan", "Na", *[None] * 4]
    assert list_people(workspace, ["AB", "NA"], codes={"person": {"NA": "Na"}}) == ["AB", "Na"]
    assert list_people(workspace, ["p01", "na", "NAN", "Null"]) == ["p01", None, None, None]
    assert list_people(workspace, ["Ann", "na", "Na"]) == ["Ann", None, "Na"]


def test_name_resembling_missing_value_among_ids_is_ambiguous(workspace):
    with pytest.raises(AgelineError, match=r"'Nan' of .* could be a name or a missing value"):
        list_people(workspace, ["p01", "Nan"])
    assert list_people(workspace, ["p01", "Nan"], codes={"person": {"Nan": "Nan"}}) == ["p01", "Nan"]
    assert list_people(workspace, ["p01", "Nan"], codes={"person": {"Nan": ""}}) == ["p01", None]


def test_only_none_clears_a_label(workspace):
    rows = "mine,a.jpg,31,-,NA\nmine,a.jpg,31,na,\nmine,b.jpg,,none,N/A\nmine,c.jpg,,Nan,None\n"
    workspace.corrections_path.write_text(f"source,origin,age,person,gender\n{rows}")
    records = read_table(workspace, "file,age,person,gender\na.jpg,3,Ann,f\nb.jpg,3,Ann,f\nc.jpg,3,Ann,f\n").photos
    labels = [(record.label.age, record.label.person, record.label.gender) for record in records]
    assert labels == [(31, "Ann", "female"), (3, None, "female"), (3, "Nan", None)]


def test_correction_does_not_apply_to_similar_name_or_origin(workspace):
    workspace.corrections_path.write_text("source,origin,who,age\nmine,,Lina,50\nmine,A.jpg,,60\n")
    write_files(workspace.root / "set", {"A.jpg": "other"})
    records = read_table(workspace, "file,age,person\na.jpg,3,Li Na\nb.jpg,3,Lina\nA.jpg,3,\n").photos
    assert [record.label.age for record in records] == [3, 50, 60]


@pytest.mark.parametrize(
    ("column_names", "values"),
    [
        ("x_min,y_min,x_max,y_max", "10,20,50,80"),
        ("width,height,xmin,ymin,xmax,ymax", "640,480,10,20,50,80"),
        ("X1,X2,Y1,Y2", "10,50,20,80"),
        ("Top,Right,Bottom,Left", "20,50,80,10"),
        ("bbox_x,bbox_y,bbox_w,bbox_h", "10,20,40,60"),
        ("x_1,y_1,width,height", "10,20,40,60"),
        ("face x0 (px),face y0 (px),face x1 (px),face y1 (px)", "10,20,50,80"),
        ("BoundingBox.Left,BoundingBox.Top,BoundingBox.Width,BoundingBox.Height", "10,20,40,60"),
        ("FaceRectX,FaceRectY,FaceRectWidth,FaceRectHeight", "10,20,40,60"),
        ("startX,startY,endX,endY", "10,20,50,80"),
        ('"box [xmin, ymin, w, h]"', "10 20 40 60"),
        ('"box [xmin, ymin, xmax, ymax]"', "10 20 50 80"),
        ("bbox_xywh", '"[10, 20, 40, 60]"'),
        ("bbox (xywh)", "10 20 40 60"),
        ('"box [x, y, w, h]"', "10 20 40 60"),
        ("width,height,x,y,face_width,face_height", "1920,1080,10,20,40,60"),
        ("width,height,xmin,ymin,box_w,box_h", "1920,1080,10,20,40,60"),
    ],
)
def test_box_columns_are_read(workspace, column_names, values):
    (record,) = read_table(workspace, f"file,age,{column_names}\na.jpg,30,{values}\n").photos
    assert (record.hint.box_xyxy, record.hint.landmarks_xy) == ((10, 20, 50, 80), None)


@pytest.mark.parametrize(
    "column_names",
    [
        [f"{name}_{axis}" for name in ("lefteye", "righteye", "nose", "leftmouth", "rightmouth") for axis in "xy"],
        [f"{axis}{index}" for index in range(1, 6) for axis in "xy"],
        [f"landmark_{index}_{axis}" for index in range(5) for axis in "xy"],
    ],
)
def test_landmark_columns_are_read(workspace, column_names):
    (record,) = read_table(workspace, f"file,age,{','.join(column_names)}\na.jpg,30,0,1,2,3,4,5,6,7,8,9\n").photos
    assert (record.hint.box_xyxy, record.hint.landmarks_xy) == (None, tuple(range(10)))


def test_photo_may_have_row_for_each_face(workspace):
    text = "file,age,x,y,w,h\na.jpg,30,0,0,9,9\na.jpg,5,20,0,9,9\nb.jpg,7,1,2,,\n"
    listing = read_table(workspace, text)
    assert len({record.key for record in listing.photos}) == len({record.hint for record in listing.photos}) == 2
    assert [reject.reason for reject in listing.rejects] == ["bad_label"]
    workspace.corrections_path.write_text("source,origin,age\nmine,a.jpg,31\n")
    with pytest.raises(AgelineError, match="several faces"):
        read_table(workspace, text)


@pytest.mark.parametrize(
    ("encoding", "name_encoding", "name"),
    [
        ("gbk", "gbk", "照片/样本.jpg"),
        ("gbk", "gbk", "图片/first.jpg"),
        ("gbk", "utf-8", "照片/样本.jpg"),
        ("cp932", "cp932", "写真/表.jpg"),
        ("cp1252", "cp850", "José Jörg.jpg"),
        ("cp1252", "utf-8", "José Jörg.jpg"),
        ("cp1251", "cp866", "Фотография.jpg"),
    ],
)
@pytest.mark.parametrize("path", ["set/a.zip", "set"])
def test_encoding_applies_to_member_names(workspace, encoding, name_encoding, name, path):
    placeholder = "x" * len(name.encode(name_encoding))
    archive_path = write_files(
        workspace.root / "set/a.zip", {"t.csv": f"file,age\n{name},3".encode(encoding), placeholder: "a"}
    )
    archive_path.write_bytes(archive_path.read_bytes().replace(placeholder.encode(), name.encode(name_encoding)))
    listing = collect_test_source(workspace, "table", path, encoding=encoding)
    assert [record.origin for record in listing.photos] == [name]


def test_add_suggests_no_pattern_for_unmarked_numbers(workspace, monkeypatch, capsys):
    write_files(workspace.root / "set", {"train/1.jpg": "a", "train/2.jpg": "b", "list/train_age.txt": "30\n40\n"})
    monkeypatch.chdir(workspace.root)
    assert main(["add", "mine", "set"]) == 1
    assert "{age}" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "paths",
    [
        ("1-25/1.jpg", "1-25/25.jpg", "26-50/26.jpg"),
        ("months/age_12/a.jpg", "months/age_18/b.jpg"),
        ("reunion_25_years/a.jpg", "reunion_25_years/b.jpg"),
    ],
)
def test_add_chooses_no_pattern_for_ambiguous_numbers(workspace, monkeypatch, capsys, paths):
    write_files(workspace.root / "set", {path: path for path in paths})
    monkeypatch.chdir(workspace.root)
    assert main(["add", "mine", "set"]) == 1
    assert "contain ages in years" in capsys.readouterr().err


@pytest.mark.parametrize("column_name", ["AgeMonths", "ageInMonths", "agedays"])
def test_chosen_age_column_must_be_in_years(workspace, column_name):
    with pytest.raises(AgelineError, match="must be in years"):
        read_table(workspace, f"file,{column_name}\na.jpg,30\n", columns={"age": column_name})


def test_stray_quotes_are_detected_among_ids(workspace):
    with pytest.raises(AgelineError, match="lines 2 to 4: a quote"):
        read_table(workspace, 'id,age,note\na,30,"tall\nb,31\nc,32"\n', columns={"file": "{id}.jpg"})


def test_reference_cell_may_have_one_url_on_each_line(workspace):
    urls = [f"https://example.org/{name}" for name in ("talk", "a.jpg", "b.jpg")]
    text = f'url,reference,person,birth_year,year\n{urls[0]},"{urls[1]}\n{urls[2]}",Ann,1980,2010\n'
    assert list(read_table(workspace, text, kind="interviews").videos[0].label.references) == urls[1:]


def test_adience_aligned_archive_is_read(workspace):
    table = "user_id\toriginal_image\tface_id\tage\tgender\n7@N0\t1_o.jpg\t2\t(25, 32)\tf\n"
    files = {"fold_0_data.txt": table, "aligned/7@N0/landmark_aligned_face.2.1_o.jpg": "a"}
    (record,) = collect_test_source(workspace, "adience", write_files(workspace.root / "set", files)).photos
    assert record.blob.read() == b"a"


def test_f_score_rule_is_not_guessed(workspace):
    write_files(workspace.root, {"summe.h5": encode_eccv16_h5({"video_1": create_eccv16_video(0)})})
    with pytest.raises(AgelineError, match="f_score_by"):
        collect_test_source(workspace, "eccv16", "summe.h5")


@pytest.mark.parametrize("kind", ["table", "interviews"])
def test_outside_paths_need_allow_paths(workspace, kind):
    write_files(workspace.root, {"private/a.jpg": "a", "private2/b.jpg": "b"})
    paths = ["../private/a.jpg", workspace.root / "private/a.jpg", "../private2/b.jpg", workspace.root / "set/c.jpg"]
    text = "file,age,person,birth_year,year\n" + "".join(f"{path},30,Ann,1980,2010\n" for path in paths)
    for allow_paths, denied_count in (([], 3), (["private"], 1)):
        rejects = read_table(workspace, text, kind=kind, allow_paths=allow_paths).rejects
        assert [reject.reason for reject in rejects] == ["forbidden_address"] * denied_count


def test_outside_reference_is_not_read(workspace):
    write_files(workspace.root, {"private/a.jpg": "a"})
    text = "file,person,birth_year,year,reference\nb.jpg,Ann,1980,2010,../private/a.jpg\n"
    assert read_table(workspace, text, kind="interviews").videos[0].label.references == {"../private/a.jpg": None}


def test_add_shows_and_writes_outside_directories(workspace, monkeypatch, capsys):
    write_files(workspace.root, {"labels/t.csv": "file,age\n../photos/a.jpg,3\n", "photos/a.jpg": "a"})
    monkeypatch.chdir(workspace.root)
    assert main(["add", "mine", "labels/t.csv"]) == 0
    assert "`allow_paths`:\n  photos\n" in capsys.readouterr().out
    assert load_params(workspace.params_path).sources["mine"].allow_paths == ["photos"]


@pytest.mark.parametrize("cell", ["Z1048576", "XFD1048576"])
def test_workbook_with_distant_cell_is_refused(workspace, cell):
    workbook = openpyxl.Workbook()
    original_buffer = io.BytesIO()
    edited_buffer = io.BytesIO()
    for row in (["file", "age"], ["a.jpg", 30], ["x"]):
        workbook.active.append(row)
    workbook.save(original_buffer)
    with zipfile.ZipFile(original_buffer) as original_zip, zipfile.ZipFile(edited_buffer, "w") as archive:
        for name in original_zip.namelist():
            archive.writestr(name, original_zip.read(name).replace(b'r="A3"', f'r="{cell}"'.encode()))
    with pytest.raises(AgelineError, match="a cell far below"):
        read_table(workspace, edited_buffer.getvalue(), "t.xlsx")


def test_gzip_bomb_is_refused_without_kind(workspace, monkeypatch, capsys):
    write_files(workspace.root, {"t.csv.gz": gzip.compress(b"file,age\n") + gzip.compress(b"a.jpg,3\n" * 2**21) * 128})
    monkeypatch.chdir(workspace.root)
    assert main(["add", "mine", "t.csv.gz"]) == 1
    assert "over the limit" in capsys.readouterr().err


def test_resolving_absolute_windows_paths_scales_linearly(workspace):
    def count_calls(row_count):
        rows = "".join(f"C:/study/subject{index}/{index}.jpg,30\n" for index in range(row_count))
        write_files(workspace.root / "set", {f"{index}.jpg": "a" for index in range(row_count)})
        with cProfile.Profile() as profile:
            assert len(read_table(workspace, f"file,age\n{rows}").photos) == row_count
        return sum(entry.callcount for entry in profile.getstats())

    assert count_calls(800) < 4.4 * count_calls(200)


@pytest.mark.parametrize(
    "text",
    [
        'file,age,landmarks,score\na.jpg,30,"[[10. 20.]\n [30. 20.]\n [20. 30.]\n [12. 40.]\n [28. 40.]]",0.99\n',
        'id,file,age,address\n1,a.jpg,30,"Main St 1\n10115 Berlin, Mitte, Germany, Europe"\n',
    ],
)
def test_multiline_cell_is_not_reported_as_stray_quotes(workspace, text):
    assert [(record.origin, record.label.age) for record in read_table(workspace, text).photos] == [("a.jpg", 30)]
