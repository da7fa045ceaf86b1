import json

import pytest

from ageline.datasets.scan import scan_workspace
from ageline.schemas.errors import AgelineError
from ageline.schemas.params import parse_params
from support.files import collect_test_source, write_files

LABEL_TABLE = "file,age,person,gender\na.jpg,30,Ann,f\nb.jpg,thirty,ANN,f\nc.jpg,40,Bo,m\n"
CORRECTIONS_HEADER = "source,origin,who,age,person,gender,note\n"


@pytest.fixture
def source_directory(workspace):
    return write_files(workspace.root / "set", {"t.csv": LABEL_TABLE, "a.jpg": "a", "b.jpg": "b", "c.jpg": "c"})


def list_labels(listing):
    return [
        (record.label.age_min, record.label.age_max, record.label.person, record.label.gender)
        for record in listing.photos
    ]


def test_corrections_replace_invalid_age_rename_person_and_clear_label(workspace, source_directory):
    rows = "Mine,B.JPG,,25-32,,,Typed out\nmine,,ann,,Anne,\nmine,c.jpg,,,none,f\nother,x.jpg,,1\n"
    workspace.corrections_path.write_text(f"Ours\n{CORRECTIONS_HEADER}{rows}".replace(",", ";"))
    assert list_labels(collect_test_source(workspace, "table", source_directory)) == [
        (30, 30, "Anne", "female"),
        (25, 32, "Anne", "female"),
        (40, 40, None, "female"),
    ]


def test_corrections_ignore_source_codes_and_accept_column_synonyms(workspace, source_directory):
    workspace.corrections_path.write_text("Source,File,Age,Sex\nmine,c.jpg,35,f\n")
    listing = collect_test_source(workspace, "table", source_directory, codes={"age": {40: "0-9"}})
    assert list_labels(listing) == [(35, 35, "Bo", "female")]


def test_corrections_apply_to_pattern_labels_and_video_years(workspace):
    workspace.corrections_path.write_text(
        "source,origin,who,age,birth_year\nphotos,,001,9,\nphotos,odd.jpg,,5,\nvideos,,ann,,1950\n"
    )
    files = {"001A02.JPG": "", "odd.jpg": "", "t.csv": "person,born,year,file\nAnn,1990,1985,a.mp4\n", "a.mp4": ""}
    path = write_files(workspace.root / "set", files)
    listing = collect_test_source(workspace, "fgnet", path, "photos")
    assert list_labels(listing) == [(9, 9, "001", None), (5, 5, None, None)]
    assert collect_test_source(workspace, "interviews", path, "videos").videos[0].label.birth_year == 1950


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CORRECTIONS_HEADER + "mien,a.jpg,,3", "line 2: unknown source 'mien'; did you mean 'mine'"),
        (CORRECTIONS_HEADER + "mine,z.jpg,,3", "line 2: source mine has no input 'z.jpg'"),
        (CORRECTIONS_HEADER + "mine,a.jpg,,300", "line 2: age 300 is not within"),
        (CORRECTIONS_HEADER + "mine,a.jpg,,3\nmine,a.jpg,,4", "line 3: its age conflicts with line 2"),
        (CORRECTIONS_HEADER + "mine,,,3", "either an origin"),
        ("source,origin,age,persn\nmine,a.jpg,3,Bo", "did you mean 'person'"),
    ],
)
def test_unmatched_or_invalid_correction_is_error(workspace, source_directory, text, message):
    workspace.corrections_path.write_text(text)
    with pytest.raises(AgelineError, match=message):
        scan_workspace(workspace, parse_params({"sources": {"mine": {"kind": "table", "path": "set"}}}))


def test_only_semantic_correction_change_triggers_rebuild(workspace):
    write_files(workspace.root / "set.zip", {"001A02.JPG": ""})
    source_hashes = []
    for row in ("", "mine,001A02.JPG,,3", "mine,001A02.JPG,,3,,,Checked", "mine,001A02.JPG,,4"):
        workspace.corrections_path.write_text(CORRECTIONS_HEADER + row)
        scan_workspace(workspace, parse_params({"sources": {"mine": {"kind": "fgnet", "path": "set.zip"}}}))
        source_hashes.append(json.loads(workspace.source_lock_path.read_text())["sources"])
    assert [source_hashes.index(hashes) for hashes in source_hashes] == [0, 1, 1, 3]
