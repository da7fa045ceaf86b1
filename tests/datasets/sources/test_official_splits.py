"""Which inputs get a fixed split, and the settings `max_samples` and `extra_columns`."""

import pytest

from ageline.datasets.sources.extra_columns import convert_extra_values
from ageline.schemas.errors import AgelineError
from support.files import collect_test_source, write_files
from support.samples import create_sample_record


@pytest.fixture
def collect_splits(workspace):
    def collect_splits(kind, files, **settings):
        listing = collect_test_source(workspace, kind, write_files(workspace.root / "set", files), **settings)
        splits = {record.origin: record.fixed_split for record in listing.records}
        return splits | {reject.origin: reject.split for reject in listing.rejects}

    return collect_splits


@pytest.mark.parametrize(
    "expected",
    [
        {"train/a.jpg": "train", "test/b.jpg": "test", "Validation/c.jpg": "val", "other/d.jpg": None},
        {"test/TrainingSet/Val/a.jpg": "train", "test/test_images/Val/b.jpg": "test"},
        {"train_test_split/trainval/a.jpg": "train", "train_test_split/testset/b.jpg": "test"},
        {"train/a.jpg": None, "train/b.jpg": None},
        {"Val/a.jpg": None, "Train/b.jpg": None, "Ann/c.jpg": None, "Bo/d.jpg": None, "Cy/e.jpg": None},
        {"contest/a.jpg": None, "restrain/b.jpg": None},
    ],
)
def test_directories_give_split_only_if_they_partition_the_source(collect_splits, expected):
    assert collect_splits("photos", dict.fromkeys(expected, "")) == expected


@pytest.mark.parametrize("heading", ["split", " Split ", "data_split", "Train/Test"])
def test_split_column_is_read_in_its_usual_spellings_also_for_rejects(collect_splits, heading):
    cells = {"TRAINING": "train", "valid": "val", "dev": "val", " Test ": "test", "": None, "NA": None}
    rows = "".join(f"train/{index}.jpg,{index or 'x'},{cell}\n" for index, cell in enumerate(cells))
    splits = collect_splits("table", {"t.csv": f"file,age,{heading}\n{rows}", "train/1.jpg": "", "train/3.jpg": ""})
    assert splits == {f"train/{index}.jpg": split for index, split in enumerate(cells.values())}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"codes": {"split": {0: "train", 2: "test"}}}, ["train", "test"]),
        ({"split": "hash"}, [None, None]),
        ({"split": "Validation"}, ["val", "val"]),
    ],
)
def test_unknown_split_stops_source_unless_defined_or_overridden(collect_splits, settings, expected):
    files = {"t.csv": "file,age,split\na.jpg,3,0\nb.jpg,4,2\n", "a.jpg": "", "b.jpg": ""}
    with pytest.raises(AgelineError, match=r"cell C2 .*the split '0' is not train, val or test"):
        collect_splits("table", files)
    assert list(collect_splits("table", files, **settings).values()) == expected


def test_table_per_split_is_read_without_options(collect_splits):
    files = {f"{split}.csv": f"file,age\nimg/{split[1]}.jpg,3\n" for split in ("train", "test")}
    assert collect_splits("table", files | {"img/r.jpg": "", "img/e.jpg": ""}) == {
        "img/r.jpg": "train",
        "img/e.jpg": "test",
    }


@pytest.mark.parametrize(
    ("kind", "files", "settings", "expected"),
    [
        ("appa_real", {"gt_avg_test.csv": "file_name,real_age\n0.jpg,3\n"}, {}, "test"),
        ("fairface", {"fairface_val.csv": "file,age,race\nval/1.jpg,3-9,x\n"}, {}, "val"),
        (
            "fairface",
            {"fairface_val.csv": "file,age,race\nval/1.jpg,3-9,x\n"},
            {"codes": {"split": {"val": "test"}}},
            "test",
        ),
        ("megaage", {"list/test_name.txt": "1.jpg\r\n\r\n", "list/test_age.txt": "3"}, {}, "test"),
        ("webdataset", {"a.jpg": "", "a.json": '{"age": 3, "split": "val"}'}, {}, "val"),
        ("interviews", {"t.csv": "file,name,born,year,split\na.mp4,Ann,1980,2000,test\n"}, {}, "test"),
    ],
)
def test_one_part_of_published_set_keeps_its_split(collect_splits, kind, files, settings, expected):
    assert list(collect_splits(kind, files, **settings).values()) == [expected]


def test_table_without_split_column_takes_split_from_its_name(collect_splits):
    files = {"train.csv": "file,age,split\na.jpg,3,train\nb.jpg,3,val\n", "test.csv": "file,age\nc.jpg,3\n"}
    assert collect_splits("table", files) == {"a.jpg": "train", "b.jpg": "val", "c.jpg": "test"}


def test_official_split_that_source_lacks_is_error(collect_splits):
    with pytest.raises(AgelineError, match="split is official, but the source has neither"):
        collect_splits("photos", {"a.jpg": ""}, split="official")


def test_paired_lists_of_different_lengths_are_error(collect_splits):
    with pytest.raises(AgelineError, match=r"has 2 names, but list/train_age\.txt has 1 ages"):
        collect_splits("megaage", {"list/train_name.txt": "1.jpg\n2.jpg\n", "list/train_age.txt": "\n3\n"})


def test_subsets_are_nested_and_survive_added_files(workspace):
    def select_origins(file_count, max_samples):
        path = write_files(workspace.root / "set", {f"{index}.jpg": "" for index in range(file_count)})
        listing = collect_test_source(workspace, "photos", path, max_samples=max_samples)
        assert [reject.reason for reject in listing.rejects] == ["not_selected"] * (file_count - max_samples)
        assert len(listing.requested_files) == max_samples
        return {record.origin for record in listing.records}

    subset = select_origins(100, 20)
    assert select_origins(100, 10) < subset
    assert len(select_origins(101, 20) & subset) >= 19


def test_extra_column_may_also_be_label_and_must_exist(workspace):
    path = write_files(workspace.root / "set", {"t.csv": "file;Real Age;Std\na.jpg;3;1,5\n", "a.jpg": ""})
    (record,) = collect_test_source(workspace, "table", path, extra_columns=["real age", "STD"]).records
    assert (record.label.age, record.extra) == (3, {"real_age": "3", "std": "1,5"})
    with pytest.raises(AgelineError, match="extra_columns has an unknown column 'stdev'"):
        collect_test_source(workspace, "table", path, extra_columns="stdev")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1,5", "", "NA", "-2e-1", 3.0], [1.5, None, None, -0.2, 3.0]),
        (["007", "8", ""], ["007", "8", None]),
        (["12345678901234567", 8.0], ["12345678901234567", "8"]),
        (["1,234", "NA"], ["1,234", "NA"]),
    ],
)
def test_extra_column_is_numeric_only_if_no_value_changes(values, expected):
    samples = [create_sample_record(index, extra={"label": value}) for index, value in enumerate(values)]
    convert_extra_values(samples)
    assert [sample.to_row()["label"] for sample in samples] == expected
