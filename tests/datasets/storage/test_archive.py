import gzip
import io
import tarfile
import zipfile

import pytest

from ageline.datasets.hashing import hash_bytes
from ageline.datasets.storage import archive
from ageline.schemas.errors import AgelineError
from support.files import collect_test_source, write_files
from support.samples import create_sample_record, write_dataset


@pytest.fixture
def encode_archive(tmp_path_factory):
    return lambda files, name="a.zip": write_files(tmp_path_factory.mktemp("packed") / name, files).read_bytes()


def read_photo_contents(listing):
    assert listing.rejects == []
    return {record.origin: record.blob.read() for record in listing.photos}


@pytest.mark.parametrize("name", ["set.zip", "set.tar", "set.tar.gz"])
@pytest.mark.parametrize("kept_fraction", [0, 0.3, 0.6])
def test_truncated_archive_is_refused(workspace, name, kept_fraction):
    path = write_files(
        workspace.root / name, {f"{index:03d}A02.JPG": hash_bytes(bytes(index)) * 8 for index in range(100)}
    )
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * kept_fraction) // 1024 * 1024])
    with pytest.raises(AgelineError, match="not a complete zip or tar"):
        collect_test_source(workspace, "fgnet", path)


@pytest.mark.parametrize("name", ["set.zip", "set.tar"])
@pytest.mark.parametrize("member_name", ["../001A02.JPG", "a/../../001A02.JPG", "/tmp/001A02.JPG", "C:/001A02.JPG"])
def test_member_path_traversal_is_refused(workspace, name, member_name):
    with pytest.raises(AgelineError, match="points outside the archive"):
        collect_test_source(workspace, "fgnet", write_files(workspace.root / "deep" / name, {member_name: "one"}))
    assert not list(workspace.root.rglob("*.JPG"))


@pytest.mark.parametrize(("link_type", "target"), [(tarfile.SYMTYPE, "../001A02.JPG"), (tarfile.LNKTYPE, "001A02.JPG")])
def test_link_is_followed_only_inside_archive(workspace, link_type, target):
    def collect_archive_with_link(name, target):
        path = write_files(workspace.root / name, {"001A02.JPG": "one"})
        with tarfile.open(path, "a") as tar:
            link = tarfile.TarInfo("b/002A02.JPG")
            link.type = link_type
            link.linkname = target
            tar.addfile(link)
        return collect_test_source(workspace, "fgnet", path)

    assert read_photo_contents(collect_archive_with_link("in.tar", target)) == {
        "001A02.JPG": b"one",
        "b/002A02.JPG": b"one",
    }
    with pytest.raises(AgelineError, match="points outside the archive"):
        collect_archive_with_link("out.tar", f"../{target}")


@pytest.mark.parametrize("container", ["folder", "set.tar.gz"])
def test_nested_archives_are_read_up_to_depth_limit(workspace, encode_archive, container):
    inner_archive = encode_archive(
        {"b.tar": encode_archive({"001A02.JPG": "one", "__MACOSX/._001A02.JPG": "x"}, "b.tar")}
    )
    listing = collect_test_source(workspace, "fgnet", write_files(workspace.root / container, {"a.zip": inner_archive}))
    assert read_photo_contents(listing) == {"a.zip/b.tar/001A02.JPG": b"one"}
    too_deep_files = {
        "d.zip": encode_archive(
            {"c.zip": inner_archive} if container != "folder" else {"e.zip": encode_archive({"c.zip": inner_archive})}
        )
    }
    with pytest.raises(AgelineError, match="at most 3 levels deep"):
        collect_test_source(workspace, "fgnet", write_files(workspace.root / "deep" / container, too_deep_files))


def test_table_finds_photos_in_sibling_archive(workspace, encode_archive):
    files = {"t.csv": "file,age\nimages/a.jpg,3\nb.jpg,4\n", "images.zip": encode_archive({"a.jpg": "a", "b.jpg": "b"})}
    listing = collect_test_source(workspace, "table", write_files(workspace.root / "set", files))
    assert read_photo_contents(listing) == {"images/a.jpg": b"a", "b.jpg": b"b"}


def test_archive_and_its_extracted_copy_count_once(workspace, encode_archive):
    files = {"001A02.JPG": "one", "002A02.JPG": "two"}
    path = write_files(workspace.root / "set", files | {"a.zip": encode_archive(files | {"002A02.JPG": "other"})})
    assert list(read_photo_contents(collect_test_source(workspace, "fgnet", path))) == [*files, "a.zip/002A02.JPG"]


def test_archived_table_is_not_shadowed_by_same_name(workspace, encode_archive):
    zip_bytes = encode_archive({"t.csv": "file,age\nz.jpg,4\n", "z.jpg": "z"})
    path = write_files(workspace.root / "set", {"t.csv": "file,age\na.jpg,3\n", "a.jpg": "a", "b.zip": zip_bytes})
    assert read_photo_contents(collect_test_source(workspace, "table", path, labels="*.csv")) == {
        "a.jpg": b"a",
        "b.zip/z.jpg": b"z",
    }


def test_macos_zip_preserves_accented_names(workspace, encode_archive):
    data = encode_archive({"t.csv": "file,age\né.jpg,3\n", "XX.jpg": "a"}).replace(b"XX.jpg", "é.jpg".encode())
    path = write_files(workspace.root, {"mac.zip": data}) / "mac.zip"
    assert read_photo_contents(collect_test_source(workspace, "table", path)) == {"é.jpg": b"a"}


@pytest.mark.parametrize("bomb_type", ["one large member", "many empty members", "many small bombs"])
def test_archive_bomb_is_refused(workspace, encode_archive, monkeypatch, bomb_type):
    monkeypatch.setattr(archive, "MIN_EXTRACTION_QUOTA_BYTES", 2**22)
    files = {
        "one large member": lambda: {"001A02.JPG": bytes(2**23)},
        "many empty members": lambda: {f"{index}.jpg": b"" for index in range(3000)},
        "many small bombs": lambda: {
            f"{index}.tar.gz": encode_archive({"a.jpg": bytes(2**21)}, "a.tar.gz") for index in range(4)
        },
    }[bomb_type]()
    with pytest.raises(AgelineError, match="over 100 times its size"):
        collect_test_source(workspace, "fgnet", write_files(workspace.root / "set.tar.gz", files))


def test_compressed_table_bomb_is_refused(workspace, monkeypatch):
    monkeypatch.setattr("ageline.datasets.tables.formats.MAX_TABLE_BYTES", 2**20)
    workbook_buffer = io.BytesIO()
    with zipfile.ZipFile(workbook_buffer, "w", zipfile.ZIP_DEFLATED) as workbook_zip:
        workbook_zip.writestr("xl/sharedStrings.xml", bytes(2**21))
    for name, data in {"t.csv.gz": gzip.compress(bytes(2**21)), "t.xlsx": workbook_buffer.getvalue()}.items():
        with pytest.raises(AgelineError, match="over the limit"):
            collect_test_source(workspace, "table", write_files(workspace.root / "set", {name: data}) / name)


def test_published_shards_are_readable_as_source(workspace):
    samples = [
        create_sample_record(1, person="A", gender="male"),
        create_sample_record(2, age=None, age_max=9.0, age_basis="range"),
    ]
    samples += [
        create_sample_record(3, age_min=2.0, age_basis="dates"),
        create_sample_record(4, age_basis="estimated", population="x"),
    ]
    listing = collect_test_source(workspace, "webdataset", write_dataset(workspace.root / "old", samples) / "faces")
    labels = {record.origin.split("/")[-1].removesuffix(".jpg"): vars(record.label) for record in listing.photos}
    label_fields = vars(listing.photos[0].label)
    assert labels == {sample.key: {name: getattr(sample, name) for name in label_fields} for sample in samples}
    assert (listing.input_count, {record.hint.landmarks_xy for record in listing.photos}) == (4, {None})
