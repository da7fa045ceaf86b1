"""Tests that apply to every built-in kind, read from a directory, a zip or a tar."""

import numpy as np
import pytest

from ageline.datasets.sources.contract import breaches
from ageline.datasets.sources.detection import UNKNOWN_KIND, infer_source_settings
from ageline.datasets.sources.registry import BUILTIN_KINDS
from ageline.datasets.storage.location import open_source_files
from ageline.schemas.errors import AgelineError
from ageline.schemas.sources import Source
from support.annotated import create_eccv16_video, encode_eccv16_h5, encode_mat, format_ratings_tsv
from support.files import collect_test_source, write_files
from support.parquet import encode_hub_parquet
from support.paths import REPOSITORY_ROOT

FGNET_POINTS = "version: 1\nn_points: 68\n{\n" + "".join(f"{index} {100 + index}.5\n" for index in range(68)) + "}\n"
WIKI_METADATA = np.array(
    [
        (
            ["17/a.jpg", "17/b.jpg", "17/c.jpg"],
            [723671] * 3,
            [2009, 1970, 2009],
            [1, 0, np.nan],
            ["Å B"] * 3,
            [4, 4, 4],
            [np.nan, np.nan, 2],
        )
    ],
    [
        (name, object)
        for name in ("full_path", "dob", "photo_taken", "gender", "name", "face_score", "second_face_score")
    ],
)
WIKI_METADATA["full_path"][0] = np.array(WIKI_METADATA["full_path"][0], object)
WIKI_METADATA["name"][0] = np.array(WIKI_METADATA["name"][0], object)
ADIENCE_HEADER = "user_id\toriginal_image\tface_id\tage\tgender\tx\n"
APPA_HEADER = "file_name,num_ratings,apparent_age_avg,apparent_age_std,real_age\n"
MORPH_HEADER = "id_num,picture_num,dob,doa,race,gender,facial_hair,age,age_diff,glasses,photo\n"
SETTINGS_BY_KIND = {"pattern": {"pattern": "{gender}/age{age}/*"}, "eccv16": {"f_score_by": "mean"}}
IGNORED_FILES = {"__MACOSX/._001A02.JPG": "", "Thumbs.db": "", ".DS_Store": "", "README.txt": ""}

# Each value is (extra files, expected result by origin). A result is a reject reason, or else
# (age_min, age_max, person, gender, population) for a face and (annotator count, frame count, f_score_by) for an
# annotated video.
EXAMPLES_BY_KIND = {
    "adience": (
        {
            "fold_0_data.txt": ADIENCE_HEADER + "3@N06\ta_o.jpg\t1\t(25, 32)\tf\t0\n3@N06\ta_o.jpg\t2\t35\tu\t0\n",
            "fold_1_data.txt": ADIENCE_HEADER + "7@N04\tb_o.jpg\t3\tNone\tm\t0\n7@N04\tb_o.jpg\t4\t(25, 23)\t\t0\n",
            "fold_frontal_0_data.txt": ADIENCE_HEADER + "3@N06\ta_o.jpg\t1\t(25, 32)\tf\t0\n",
        },
        {
            "faces/3@N06/coarse_tilt_aligned_face.1.a_o.jpg": (25, 32, "1", "female", None),
            "faces/3@N06/coarse_tilt_aligned_face.2.a_o.jpg": (35, 35, "2", None, None),
            "faces/7@N04/coarse_tilt_aligned_face.3.b_o.jpg": "bad_label",
            "faces/7@N04/coarse_tilt_aligned_face.4.b_o.jpg": "impossible_age",
        },
    ),
    "afad": (
        {},
        {
            "AFAD-Full/15/111/638660-0.jpg": (15, 15, None, "male", None),
            "AFAD-Full/72/112/12-1.jpg": (72, 72, None, "female", None),
            "AFAD-Full/72/113/12-1.jpg": "bad_label",
        },
    ),
    "agedb": (
        {},
        {
            "AgeDB/12083_ElsaMartinelli_74_f.jpg": (74, 74, "ElsaMartinelli", "female", None),
            "AgeDB/7_MorganFreeman _60_m.jpg": (60, 60, "MorganFreeman", "male", None),
            "AgeDB/8_MorganFreeman_61_m .jpg": (61, 61, "MorganFreeman", "male", None),
        },
    ),
    "all_age_faces": (
        {"aligned faces/07380A25.jpg": "again"},
        {
            "original images/07380A25.jpg": (25, 25, None, "female", None),
            "original images/07381A02.jpg": (2, 2, None, "male", None),
        },
    ),
    "appa_real": (
        {f"gt_avg_{split}.csv": f"{APPA_HEADER}0.jpg,9,5.1,1,{age}\n" for split, age in (("train", 4), ("valid", 40))}
        | {"train/0.jpg": "whole"},
        {"train/0.jpg_face.jpg": (4, 4, None, None, None), "valid/0.jpg_face.jpg": (40, 40, None, None, None)},
    ),
    "fairface": (
        {"fairface_label_val.csv": "file,age,gender,race,service_test\nval/1.jpg,more than 70,Male,East Asian,True\n"},
        {"val/1.jpg": (70, 120, None, "male", "east asian")},
    ),
    "imdb_wiki": (
        {"wiki_crop/wiki.mat": encode_mat(wiki=WIKI_METADATA)},
        {
            "wiki_crop/17/a.jpg": (27, 28, "Å B", "male", None),
            "wiki_crop/17/b.jpg": "impossible_age",
            "wiki_crop/17/c.jpg": "several_faces",
        },
    ),
    "megaage": (
        {"list/train_name.txt": "1.jpg\n2.jpg\n", "list/train_age.txt": "0\nx\n"},
        {"train/1.jpg": (0, 0, None, None, None), "train/2.jpg": "bad_label"},
    ),
    "parquet": (
        {"t.parquet": encode_hub_parquet([{"image": {"bytes": b"t.parquet/a.jpg", "path": "a.jpg"}, "age": 30}])},
        {"t.parquet/a.jpg": (30, 30, None, None, None)},
    ),
    "photos": ({}, {"trip/IMG_0001.jpg": (0, 120, None, None, None)}),
    "morph": (
        {"morph.csv": MORPH_HEADER + "9055,1,03/04/1950,04/03/2004,W,M,NULL,54,NULL,NULL,Album2/009055_1M54.JPG\n"},
        {"Album2/009055_1M54.JPG": (54, 54, "9055", "male", "white")},
    ),
    "pattern": (
        {},
        {
            "a/Female/age25-32/1.jpg": (25, 32, None, "female", None),
            "a/male/age7/2.jpg": (7, 7, None, "male", None),
            "a/zero.jpg": "bad_label",
        },
    ),
    "urls": (
        {"list.csv": "url,caption,age\nhttp://h.invalid/a,b,30\nhttp://h.invalid/b,,\nfile:///a.jpg,,30\n"},
        {
            "http://h.invalid/a": (30, 30, None, None, None),
            "http://h.invalid/b": "bad_label",
            "file:///a.jpg": "forbidden_address",
        },
    ),
    "webdataset": (
        {"a.json": '{"Age": 30, "sex": "f", "bbox": [0, 0, 1, 1]}', "b.age": "25-32\n", "b.cls": "3", "c.json": "["},
        {"a.jpg": (30, 30, None, "female", None), "b.png": (25, 32, None, None, None), "c.jpg": "bad_label"},
    ),
    "agfw": (
        {},
        {
            "AGFW_cropped/128/male/age_10_14/pic_0126.png": (10, 14, None, "male", None),
            "AGFW_cropped/cropped/128/female/age_60_94/pic_0126.png": (60, 94, None, "female", None),
            "AGFW_cropped/128/female/loose.jpg": "bad_label",
        },
    ),
    "cacd": (
        {},
        {
            "CACD2000/54_Bill_Pullman_0006.jpg": (54, 54, "Bill Pullman", None, None),
            "CACD2000/33_Chris_O'Dowd_0001.jpg": (33, 33, "Chris O'Dowd", None, None),
            "CACD2000/Bill.jpg": "bad_label",
        },
    ),
    "cacd_vs": ({}, {"CACD_VS/0123_1.jpg": (0, 120, None, None, None), "CACD_VS/4000_0.jpg": "bad_label"}),
    "fgnet": (
        {"FGNET/points/001a02.pts": FGNET_POINTS},
        {
            "FGNET/images/001A02.JPG": (2, 2, "001", None, None),
            "FGNET/images/001A43a.JPG": (43, 43, "001", None, None),
            "FGNET/images/cover.jpg": "bad_label",
        },
    ),
    "utkface": (
        {},
        {
            "UTKFace/25_1_2_20170116174525125.jpg.chip.jpg": (25, 25, None, "female", "asian"),
            "UTKFace/61_1_20170109142408075.jpg.chip.jpg": (61, 61, None, None, None),
            "UTKFace/53__0_20170116184028385.jpg": (53, 53, None, None, "white"),
            "UTKFace/24_0_1_20170116220224657 .jpg.chip.jpg": (24, 24, None, "male", "black"),
            "UTKFace/200_0_0_20170116174525125.jpg": "impossible_age",
        },
    ),
    "interviews": (
        {"clips.csv": "file,person,birth_year,interview_year,gender\na.mp4,p1,1960,1985,f\nb.mp4,p2,1990,1985,\n"},
        {"a.mp4": (24, 25, "p1", "female", None), "b.mp4": "impossible_age"},
    ),
    "tvsum": (
        {"data/ydata-tvsum50-anno.tsv": format_ratings_tsv({"-a_1": [[1, 2, 3], [3, 2, 1]], "b": [[1, 2], [1]]})},
        {"video/-a_1.mp4": (2, 3, "mean"), "video/b.mp4": "bad_label", "video/c.mp4": "bad_label"},
    ),
    "summe": (
        {
            "GT/A b.mat": encode_mat(user_score=[[0, 2], [1, 0], [1, 0]], FPS=25),
            "GT/c.mat": "cut",
            "videos/A b.webm": "",
        },
        {"videos/A b.mp4": (2, 3, "max"), "videos/c.mp4": "bad_label"},
    ),
    "eccv16": (
        {"a.h5": encode_eccv16_h5({"video_1": create_eccv16_video(0), "video_2": {"picks": [0]}})},
        {"video_1": (3, 1200, "mean"), "video_2": "bad_label"},
    ),
    "table": (
        {"labels.csv": 'file,age,person,gender,population\na.jpg,30,p1,F,Asian\nb/c.png,"(25, 32)",,,\nd.jpg,-31,,,\n'},
        {"a.jpg": (30, 30, "p1", "female", "asian"), "b/c.png": (25, 32, None, None, None), "d.jpg": "impossible_age"},
    ),
}


def write_example_source(kind, path):
    extra_files, expected = EXAMPLES_BY_KIND[kind]
    return write_files(
        path,
        {origin: origin for origin in expected if "://" not in origin and kind != "parquet"}
        | extra_files
        | IGNORED_FILES,
    )


@pytest.mark.parametrize("kind", BUILTIN_KINDS)
def test_every_kind_satisfies_contract(workspace, kind):
    path = write_example_source(kind, workspace.root / "set")
    source = Source(kind=kind, path=str(path), **SETTINGS_BY_KIND.get(kind, {}))
    assert list(breaches(source, workspace)) == []


@pytest.mark.parametrize("container", ["folder", "set.zip"])
@pytest.mark.parametrize("kind", BUILTIN_KINDS)
def test_every_kind_is_detected(workspace, kind, container):
    path = str(write_example_source(kind, workspace.root / container))
    files = open_source_files(path, workspace)
    inferred_source = infer_source_settings(Source(kind=UNKNOWN_KIND, path=path), files, workspace)
    assert inferred_source == Source(kind=kind, path=path, **(SETTINGS_BY_KIND[kind] if kind == "pattern" else {}))


@pytest.mark.parametrize("kind", BUILTIN_KINDS)
def test_every_kind_is_documented_with_terms(kind):
    section = (REPOSITORY_ROOT / "docs/sources.md").read_text().partition("## Kinds")[2]
    row = next(line for line in section.splitlines() if line.startswith(f"| `{kind}` |"))
    dataset_info = BUILTIN_KINDS[kind].about
    assert not dataset_info or (
        dataset_info.terms in row and (dataset_info.home or "") in row and dataset_info.citation[-4:] in row
    )


@pytest.mark.parametrize("container", ["folder", "set.tar"])
@pytest.mark.parametrize("kind", BUILTIN_KINDS)
def test_every_input_has_label_and_bytes_or_reject_reason(workspace, kind, container):
    expected = EXAMPLES_BY_KIND[kind][1]
    path = write_example_source(kind, workspace.root / container)
    listing = collect_test_source(workspace, kind, path, **SETTINGS_BY_KIND.get(kind, {}))
    inputs = [(record, record.label, record.blob) for record in listing.photos]
    inputs += [
        (record, record.label.create_label(record.label.year, "declared_year"), record.label.video)
        for record in listing.videos
    ]
    inputs += [(record, record.label, None) for record in listing.url_photos]
    labels = {
        record.origin: (label.age_min, label.age_max, label.person, label.gender, label.population)
        for record, label, _ in inputs
    }
    for record in listing.annotated_videos:
        labels[record.origin] = (*record.label.annotation.scores.shape, record.label.annotation.f_score_by)
        assert kind == "eccv16" or record.label.content.read() == record.origin.encode()
    assert labels | {reject.origin: reject.reason for reject in listing.rejects} == expected
    assert listing.input_count == len(expected)
    for record, label, blob in inputs:
        assert kind == "urls" or blob.read() == record.origin.encode()
        assert (label.age is None) == (label.age_basis in ("range", "unknown"))
    assert len({record.key for record, _, _ in inputs}) == len(inputs)


@pytest.mark.parametrize("kind", BUILTIN_KINDS)
def test_source_without_readable_inputs_is_error(workspace, kind):
    with pytest.raises(AgelineError, match="contains no"):
        collect_test_source(
            workspace, kind, write_files(workspace.root / "folder", IGNORED_FILES), **SETTINGS_BY_KIND.get(kind, {})
        )


def test_fgnet_landmarks_use_fgnet_point_order(workspace):
    path = write_files(workspace.root / "f", {"images/001A02.JPG": "", "points/001a02.pts": FGNET_POINTS})
    assert collect_test_source(workspace, "fgnet", path).photos[0].hint.landmarks_xy[::2] == (31, 36, 67, 48, 54)


def test_same_file_name_in_two_sources_gets_distinct_keys(workspace):
    path = write_files(workspace.root / "f", {"001A02.JPG": ""})
    assert len({collect_test_source(workspace, "fgnet", path, name).photos[0].key for name in ("a", "b")}) == 2
