import json
import os
import shutil

import fsspec
import pytest

from ageline.datasets.scan import forbid_rule_changes, hash_amendment_files, scan_workspace
from ageline.schemas.errors import AgelineError
from ageline.schemas.params import parse_params
from support.commands import run_command
from support.files import write_files

FILES = {"001A02.JPG": "one", "002A03.JPG": "two"}


def scan_source_hash(workspace, path, kind="fgnet", **settings):
    scan_workspace(workspace, parse_params({"sources": {"mine": {"kind": kind, "path": str(path), **settings}}}))
    return json.loads(workspace.source_lock_path.read_text())["sources"]["mine"]


@pytest.mark.parametrize("location", ["directory", "link", "set.zip", "memory://"])
def test_scan_detects_changed_added_and_removed_files(workspace, tmp_path_factory, location):
    outside = tmp_path_factory.mktemp("outside")
    hashes = []
    for files in (FILES, FILES | {"001A02.JPG": "eno"}, FILES | {"003A04.JPG": "three"}, {"001A02.JPG": "one"}, FILES):
        shutil.rmtree(outside, ignore_errors=True)
        if location == "memory://":
            path = f"memory://{outside.name}"
            store = fsspec.get_mapper(path)
            store.clear()
            store.update({name: text.encode() for name, text in files.items()})
        else:
            path = write_files(outside / location, files)
        if location == "link":
            (workspace.root / "raw").mkdir(exist_ok=True)
            (workspace.root / "raw/link").unlink(missing_ok=True)
            (workspace.root / "raw/link").symlink_to(path)
            path = "raw"
        hashes.append(scan_source_hash(workspace, path))
    assert len(set(hashes[:4])) == 4
    assert location == "set.zip" or hashes[4] == hashes[0]


def test_scan_detects_edit_with_same_size_and_mtime(workspace, monkeypatch):
    monkeypatch.setattr("ageline.datasets.storage.local.MIN_CACHED_FILE_AGE_NS", -(10**12))
    directory = write_files(workspace.root / "set", FILES)
    before = scan_source_hash(workspace, directory)
    status = (directory / "001A02.JPG").stat()
    while (directory / "001A02.JPG").stat().st_ctime_ns == status.st_ctime_ns:
        (directory / "001A02.JPG").write_text("eno")
    os.utime(directory / "001A02.JPG", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert scan_source_hash(workspace, directory) != before


def test_scan_tracks_photo_outside_table_directory(workspace):
    directory = write_files(
        workspace.root / "set", {"labels/a.csv": "file,age\n../photos/a.jpg,3\n", "photos/a.jpg": "1"}
    )
    before = scan_source_hash(workspace, directory / "labels/a.csv", "table", allow_paths="set")
    (directory / "photos/a.jpg").write_text("2")
    assert scan_source_hash(workspace, directory / "labels/a.csv", "table", allow_paths="set") != before


def test_absent_source_keeps_lock_entry(workspace):
    directory = write_files(workspace.root / "set", FILES)
    before = scan_source_hash(workspace, directory)
    shutil.rmtree(directory)
    assert scan_source_hash(workspace, directory) == before != "absent"


def test_scan_detects_change_in_indirect_import_of_plugin(workspace):
    kind = "\ufeffimport studio_helper\nfrom ageline.datasets.sources import Pattern\nclass Studio(Pattern):\n"
    files = {
        "kinds/studio.py": kind + "    defaults = {'pattern': studio_helper.PATTERN}\n",
        "lib/studio_helper/__init__.py": b"# coding: latin-1\nfrom studio_patterns import PATTERN  # \xe9\n",
        "lib/studio_helper/unused.py": "print 'Python 2'",
        "set/1_2.jpg": "a",
        "params.yaml": "sources: {mine: {kind: studio, path: set}}",
    }
    hashes = set()
    for pattern in ("{age}_#", "#_{age}*"):
        write_files(workspace.root, files | {"lib/studio_patterns.py": f"PATTERN = {pattern!r}"})
        run_command(workspace.root, "ageline", "scan", PYTHONPATH=str(workspace.root / "lib"))
        hashes.add(json.loads(workspace.source_lock_path.read_text())["sources"]["mine"])
    assert len(hashes) == 2


def test_source_table_named_corrections_does_not_hide_corrections(workspace):
    write_files(workspace.root, {"sources/corrections.csv": "person\n", "corrections.csv": "origin,age\na.jpg,1\n"})
    hash_before = hash_amendment_files(workspace)
    write_files(workspace.root, {"corrections.csv": "origin,age\na.jpg,2\n"})
    assert hash_amendment_files(workspace) != hash_before


@pytest.mark.parametrize("name", ["corrections.csv", "forgotten.txt", "kinds/mine.py"])
def test_rule_file_edited_during_build_is_reported(workspace, name):
    write_files(workspace.root, {name: "before"})
    with forbid_rule_changes(workspace):
        write_files(workspace.root, {name: "before", "sources/mine.pins.yaml": "written by the build"})
    message = f"{name.removeprefix('kinds/')} changed during the build"
    with pytest.raises(AgelineError, match=message), forbid_rule_changes(workspace):
        write_files(workspace.root, {name: "after"})
