"""Tests of the settings that `ageline add` infers, and of the options that it suggests."""

import shlex

import pytest

from ageline.cli.main import main
from ageline.datasets.overrides.denylist import Denylist, hash_denylist_origin
from ageline.schemas.params import load_params
from support.files import write_files

PERSON_COLUMN_SETTINGS = {"columns": {"person": "name"}}


@pytest.fixture
def run_add(workspace, monkeypatch, capsys):
    def run_add(files, *options, path="set"):
        """Return the added source's non-default settings, or None if none was added, and the command's output."""
        write_files(workspace.root / "set", files)
        monkeypatch.chdir(workspace.root)
        exit_status = main(["add", "mine", path, *options])
        captured = capsys.readouterr()
        source = load_params(workspace.params_path).sources.get("mine")
        assert exit_status == (0 if source or "--dry-run" in options else 1)
        return source and source.model_dump(exclude_defaults=True, exclude={"path"}), captured.out + captured.err

    return run_add


def test_add_prints_detected_columns_and_labels(run_add):
    table = "Name;Image;Age;Shoe\nAnn;a.jpg;30\nANN;b.jpg;25-32\n\x1b]0;x\x07;\x1b[2Jc.jpg;4\n".replace("0;x", "0x")
    settings, output = run_add({"t.csv": table, "README.txt": b"\xe9", "a.jpg": "a", "b.jpg": "b"}, "--dry-run")
    assert settings is None
    for fragment in ("Kind: table", "file (from Image)", "person (from Name)", "Not used: Shoe", "3 inputs, 2 of them"):
        assert fragment in output
    assert "Ages 25 to 32; 1 people" in output
    assert r"1 missing_file, such as \x1b[2Jc.jpg" in output


@pytest.mark.parametrize(
    ("files", "path", "expected"),
    [
        ({"t.csv": "image,age\na.jpg,3\n", "img/a.jpg": ""}, "set/t.csv", {"columns": {"file": "img/{image}"}}),
        ({"x/t.csv": "file,age\n01,3\n", "y/01.png": ""}, "set", {"columns": {"file": "../y/{file}.png"}}),
        (
            {"x/t.csv": "file,age\ny/a.jpg,3\n", "y/a.jpg": ""},
            "set/x/t.csv",
            {"columns": {"file": "../{file}"}, "allow_paths": ["set/y"]},
        ),
        ({"t.csv": "file,url,age\na.jpg,http://h.invalid/a,3\n", "a.jpg": ""}, "set", {}),
        ({"t.csv": "file,name,dob,date\na.jpg,Ann,1990,2020\n", "a.jpg": ""}, "set", PERSON_COLUMN_SETTINGS),
        ({"t.csv": "file,surname,name,age\na.jpg,A,B,3\n", "a.jpg": ""}, "set", {}),
        ({"t.csv": "file,age\n001A02.JPG,3\n", "001A02.JPG": ""}, "set", {}),
        ({"t.csv": "image,age\nhttp://h.invalid/a,3\n"}, "set", {"kind": "urls"}),
        ({"t.txt": "http://h.invalid/a\n"}, "set/t.txt", {"kind": "urls"}),
        (
            {"t.csv": "url,name,dob,date\nhttp://h.invalid/a.jpg,Ann,1990,2020\n"},
            "set",
            {"kind": "urls"} | PERSON_COLUMN_SETTINGS,
        ),
        ({"t.csv": "url,name,dob,date\nhttp://h.invalid/watch,Ann,1990,2020\n"}, "set", {"kind": "interviews"}),
        ({"men/age_20_24/a.jpg": ""}, "set", {"kind": "pattern", "pattern": "{gender}/age_{age_min}_{age_max}/*"}),
        ({"20-29/a.jpg": ""}, "set", {"kind": "pattern", "pattern": "{age}/*"}),
        ({"ann_34yo.jpg": ""}, "set", {"kind": "pattern", "pattern": "*{age}yo"}),
    ],
)
def test_add_detects_layout_without_options(run_add, files, path, expected):
    settings, output = run_add(files, path=path)
    assert settings == {"kind": "table"} | expected, output


@pytest.mark.parametrize(
    ("files", "option"),
    [
        ({"t.csv": "file,Alter\na.jpg,3\n", "a.jpg": ""}, "--column age=HEADING"),
        ({"a.cls": "25", "a.jpg": ""}, "--kind webdataset --column age=NAME"),
        ({"a.csv": "file,age\na.jpg,3\n", "b.csv": "file,age\na.jpg,3\n", "a.jpg": ""}, "--labels '*.csv'"),
        ({"t.csv": "file,age\na.jpg,3\n", "x/a.jpg": "", "y/a.jpg": ""}, "--column 'file=x/{file}'"),
        ({"t.csv": "file,age\né.jpg,3\n".encode("cp1252"), "é.jpg": ""}, "--encoding cp1252"),
        ({"t.csv": "file,dob,date\na.jpg,01/02/2000,2020-01-15\n", "a.jpg": ""}, "--dates day-first"),
        ({"t.csv": "file,age,sex\na.jpg,3,0\n", "a.jpg": ""}, "--code gender:0=male"),
    ],
)
def test_add_suggests_working_option_for_ambiguous_layout(run_add, files, option):
    settings, output = run_add(files)
    assert settings is None
    assert option in output
    settings, output = run_add(files, *shlex.split(option.replace("HEADING", "alter").replace("NAME", "cls")))
    assert settings, output


@pytest.mark.parametrize(
    "name", ["age_9months/a.jpg", "age_20_to_29/a.jpg", "2019/03-15/a.jpg", "ann_age12_40.jpg", "age_10_x/ann_34yo.jpg"]
)
def test_add_does_not_read_other_numbers_as_ages(run_add, name):
    assert run_add({name: ""})[0] is None


def test_add_reports_unused_table(run_add):
    assert "Not read: t.csv" in run_add({"t.csv": "Datei,Alter\n001A02.JPG,40\n", "001A02.JPG": ""})[1]


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        ({"IMG_0012.jpg": "", "trip/photo (3).jpg": "", "README.txt": "Hi"}, [], {"kind": "photos"}),
        ({"25/a.jpg": ""}, ["--unlabeled"], {"kind": "photos"}),
        ({"25/a.jpg": ""}, ["--each-face"], {"kind": "photos", "each_face": True}),
        ({"t.csv": "file,age\na.jpg,\nb.jpg,NA\n", "a.jpg": ""}, [], {"kind": "table", "unlabelled": True}),
        ({"t.csv": "file,sex\na.jpg,f\n", "a.jpg": ""}, ["--unlabelled"], {"kind": "table", "unlabelled": True}),
    ],
)
def test_add_accepts_unlabelled_photos(run_add, files, options, expected):
    settings, output = run_add(files, *options)
    assert settings == expected
    assert "Ages unknown" in output


@pytest.mark.parametrize(
    "files",
    [
        {"25/a.jpg": ""},
        {"25_ann.jpg": ""},
        {"a.jpg": "", "a.xml": ""},
        {"t.csv": "file,sex\na.jpg,f\n", "a.jpg": ""},
        {"t.csv": "file,age\na.jpg,\nb.jpg,3\n", "a.jpg": "", "b.jpg": ""},
    ],
)
def test_add_only_offers_unlabelled_where_labels_may_exist(run_add, files):
    settings, output = run_add(files)
    assert settings in (None, {"kind": "table"})
    assert "pass --unlabelled" in output


@pytest.mark.parametrize(
    ("table_name", "cells", "expected", "summary"),
    [
        ("t.csv", ("Train", "Test"), {"columns": {"split": "Subset"}}, "1 train, 1 test"),
        ("t.csv", ("indoor", "outdoor"), {}, "by a hash"),
        ("test.csv", ("indoor", "outdoor"), {"split": "test"}, "2 test"),
    ],
)
def test_add_detects_and_prints_split(run_add, table_name, cells, expected, summary):
    files = {table_name: "file,age,Subset\na.jpg,3,{}\nb.jpg,4,{}\n".format(*cells), "a.jpg": "", "b.jpg": ""}
    settings, output = run_add(files)
    assert settings == {"kind": "table"} | expected
    assert f"Split: {summary}" in output


def test_add_prefers_split_column_to_table_name_for_files_outside_source_path(run_add):
    files = {"labels/test.csv": "file,age,split\n../photos/a.jpg,3,train\n", "photos/a.jpg": ""}
    settings, output = run_add(files, path="set/labels")
    assert settings == {"kind": "table", "allow_paths": ["set/photos"]}
    assert "Split: 1 train" in output


def test_add_counts_forgotten_inputs_apart_from_losses(run_add, workspace):
    Denylist(workspace).add_hashes({hash_denylist_origin("mine", "a.jpg")})
    _, output = run_add({"t.csv": "file,age\na.jpg,3\nb.jpg,4\n", "a.jpg": "a", "b.jpg": "b"})
    assert "1 inputs are in forgotten.txt" in output
    assert "max_loss" not in output


def test_add_compares_max_loss_with_selected_inputs_only(run_add):
    """Ten losses would be within `max_loss` of all 40 inputs."""
    rows = ["file,age", *(f"{index}.jpg,{'thirty' if index % 3 else 30}" for index in range(40))]
    files = {f"{index}.jpg": str(index) for index in range(40)} | {"t.csv": "\n".join(rows)}
    assert " of 10 inputs are rejected, which exceeds" in run_add(files, "--max-samples", "10")[1]
