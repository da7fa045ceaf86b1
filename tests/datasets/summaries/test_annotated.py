"""Annotated video data sets, from their native file layouts to shards."""

import json

import numpy as np
import pytest
import webdataset

from ageline.datasets.publishing import publish
from ageline.datasets.publishing.validation import validate_dataset
from ageline.datasets.summaries.reader import SummaryReader
from ageline.schemas.errors import AgelineError
from support.annotated import (
    create_eccv16_video,
    encode_eccv16_h5,
    encode_mat,
    encode_tvsum_mat,
    format_ratings_tsv,
    publish_selection,
    select_annotated_videos,
)
from support.files import collect_test_source, write_files
from support.videos import create_indexed_frames, create_oscillating_frames, write_video

RATINGS = {"first": np.tile(np.arange(180) // 40 + 1, (2, 1)), "second": np.tile(np.arange(180) % 5 + 1, (2, 1))}


@pytest.fixture(scope="module")
def video_files(tmp_path_factory):
    """Return the bytes of two 6-second videos at 25 fps, by relative path."""
    directory = tmp_path_factory.mktemp("videos")
    paths_by_name = {
        "first": write_video(directory / "a.mp4", create_indexed_frames(150)),
        "second": write_video(directory / "b.mp4", create_oscillating_frames(150)),
    }
    return {f"video/{name}.mp4": path.read_bytes() for name, path in paths_by_name.items()}


def collect_tvsum(workspace, files, name="mine", location="set"):
    return collect_test_source(workspace, "tvsum", write_files(workspace.root / name / location, files), name)


@pytest.mark.parametrize("annotation_name", ["ydata-tvsum50.mat", "ydata-tvsum50-anno.tsv"])
def test_frames_align_with_annotations_by_time(workspace, video_files, annotation_name):
    annotation_data = format_ratings_tsv(RATINGS) if annotation_name.endswith("tsv") else encode_tvsum_mat(RATINGS, 6)
    listing = collect_tvsum(workspace, video_files | {annotation_name: annotation_data})
    selection = select_annotated_videos(workspace, listing)
    publish_selection(workspace, selection)
    validate_dataset(publish.create_manifest_table(selection.records), selection, {"mine": 2}, 5)
    reader = SummaryReader(workspace.dataset_directory)
    row_index = reader.records["origin"].to_pylist().index("video/first.mp4")
    sample = reader[row_index]
    frame_indices = [int((frame[100, 11::22, 0][:10] > 127) @ 2 ** np.arange(10)) for frame in sample["frames"]]
    assert frame_indices == [25 * index // 2 for index in range(12)]
    assert sample["annotation"].picks.tolist() == [15 * index for index in range(12)]
    assert np.array_equal(sample["annotation"].scores, RATINGS["first"])
    assert reader.records["fps"][row_index].as_py() == 30
    stock_dataset = webdataset.WebDataset(
        [str(shard_path) for shard_path in workspace.dataset_directory.glob("*/*.tar")], shardshuffle=False
    )
    assert [stock_sample["scores.npy"].shape for stock_sample in stock_dataset.decode("rgb8")] == [(2, 180)] * 2


@pytest.mark.parametrize("location", ["set", "tvsum50_ver_1_1.tar.gz"])
def test_nested_zip_archives_are_read(workspace, video_files, location):
    files_by_archive = {"video": video_files, "matlab": {"matlab/ydata-tvsum50.mat": encode_tvsum_mat(RATINGS, 6)}}
    archives = {
        f"v1_1/{name}.zip": write_files(workspace.root / "t.zip", files).read_bytes()
        for name, files in files_by_archive.items()
    }
    selection = select_annotated_videos(workspace, collect_tvsum(workspace, archives, location=location))
    assert sorted(sample.origin for sample in selection.annotated) == [f"v1_1/video.zip/{name}" for name in video_files]


@pytest.mark.parametrize(
    "reformat_text",
    [
        lambda text: "\ufeffMy ratings\r\n\r\nid\tcategory\tscores\r\n" + text.replace("\n", "\t\t\r\n\r\n"),
        lambda text: text.replace("\tVT\t", ',VT,"').replace("\n", '"\n'),
        lambda text: (
            text.replace("\tVT", "", 1).replace("VT", "2024", 1).replace("VT", "Tyres, 2").replace("first", "First", 1)
        ),
        lambda text: text.replace("\t", ";").replace(",", ",0;"),
        lambda text: text.replace("\t", ";").replace(",", ", ").upper(),
    ],
)
def test_ratings_saved_by_spreadsheet_are_read(workspace, video_files, reformat_text):
    listing = collect_tvsum(
        workspace, video_files | {"ydata-tvsum50-anno.tsv": reformat_text(format_ratings_tsv(RATINGS))}
    )
    assert [record.label.annotation.scores.tolist() for record in listing.annotated_videos] == [
        ratings.tolist() for ratings in RATINGS.values()
    ]


@pytest.mark.parametrize("line_suffix", [",x", ",3", ",,1"])
def test_invalid_rating_line_rejects_only_its_video(workspace, video_files, line_suffix):
    listing = collect_tvsum(
        workspace, video_files | {"anno.tsv": format_ratings_tsv(RATINGS).replace("\n", f"{line_suffix}\n", 1)}
    )
    assert [(reject.origin, reject.reason) for reject in listing.rejects] == [("video/first.mp4", "bad_label")]


def test_sparse_ratings_expand_to_every_sampled_frame(workspace, video_files):
    listing = collect_tvsum(
        workspace,
        {"Paris, 2.mp4": video_files["video/first.mp4"], "anno.tsv": format_ratings_tsv({"Paris, 2": [[".5", 2, 1]]})},
    )
    publish_selection(workspace, select_annotated_videos(workspace, listing))
    annotation = SummaryReader(workspace.dataset_directory).read_annotation(0)
    assert len(set(annotation.picks)) == 12
    assert annotation.scores[0, annotation.picks].tolist() == [0.5] * 4 + [2] * 4 + [1] * 4


def test_provided_shots_and_folds_are_preserved(workspace, video_files):
    shots = np.empty((2, 1), object)
    shots[:, 0] = np.array([0, 50, 181]), np.array([0, 30, 90])
    folds = [{"test_keys": keys} for keys in ([], [], [], ["video_1"], ["video_2"])]
    annotation_files = {
        "shot_TVSum.mat": encode_mat(shot_boundaries=shots),
        "folds.json": json.dumps(folds),
        "anno.tsv": format_ratings_tsv(RATINGS),
    }
    listing = collect_tvsum(workspace, video_files | annotation_files)
    assert listing.annotated_videos[0].label.annotation.bounds.tolist() == [0, 50, 180]
    assert "cover 90 frames" in listing.rejects[0].detail
    assert select_annotated_videos(workspace, listing).annotated[0].fold == 3
    with pytest.raises(AgelineError, match="disjoint"):
        collect_tvsum(workspace, video_files | annotation_files | {"folds.json": json.dumps([folds[3]] * 2)})
    with pytest.raises(AgelineError, match=r"folds\.json has 2 folds, but split\.folds is 5"):
        select_annotated_videos(
            workspace, collect_tvsum(workspace, video_files | annotation_files | {"folds.json": json.dumps(folds[3:])})
        )


def test_video_with_mismatched_annotation_is_rejected(workspace, video_files):
    short_video = write_video(workspace.root / "short.mp4", create_indexed_frames(50)).read_bytes()
    ratings = dict.fromkeys(("first", "short", "cut", "absent"), RATINGS["first"])
    files = {"first.mp4": video_files["video/first.mp4"], "short.mp4": short_video, "cut.mp4": short_video[:200]}
    listing = collect_tvsum(workspace, files | {"ydata-tvsum50.mat": encode_tvsum_mat(ratings, 9)})
    reasons = {
        reject.origin: reject.reason for reject in listing.rejects + select_annotated_videos(workspace, listing).rejects
    }
    assert reasons == {
        "first.mp4": "bad_label",
        "short.mp4": "too_short",
        "cut.mp4": "unreadable",
        "absent": "missing_file",
    }


def test_video_copies_share_group_across_sources(workspace, video_files):
    copy_path = write_video(
        workspace.root / "again.mp4", [frame[::2, ::2] for frame in create_oscillating_frames(150)], crf="32"
    )
    summe_annotation = encode_mat(user_score=RATINGS["first"].T > 4, FPS=30)
    summe_directory = write_files(
        workspace.root / "other", {"x.mp4": copy_path.read_bytes(), "x.mat": summe_annotation}
    )
    eccv16_directory = write_files(
        workspace.root / "given",
        {"a.h5": encode_eccv16_h5({"video_1": create_eccv16_video(0) | {"video_name": "First"}})},
    )
    listings = [
        collect_test_source(workspace, "summe", summe_directory, "summe"),
        collect_test_source(workspace, "eccv16", eccv16_directory, "given", f_score_by="max"),
    ]
    samples = select_annotated_videos(
        workspace, collect_tvsum(workspace, video_files | {"anno.tsv": format_ratings_tsv(RATINGS)}), *listings
    ).annotated
    assignments = {sample.origin: (sample.group, sample.split, sample.fold) for sample in samples}
    assert (
        assignments["x.mp4"]
        == assignments["video/second.mp4"]
        != assignments["video/first.mp4"]
        == assignments["video_1"]
    )


@pytest.mark.parametrize(("name", "setting", "expected"), [("tvsum.h5", "max", "max"), ("summe.h5", "Mean", "mean")])
def test_f_score_by_uses_setting_and_ignores_file_name(workspace, name, setting, expected):
    directory = write_files(workspace.root / "f", {name: encode_eccv16_h5({"video_1": create_eccv16_video(0)})})
    (record,) = collect_test_source(workspace, "eccv16", directory / name, f_score_by=setting).annotated_videos
    assert record.label.annotation.f_score_by == expected
    assert record.label.annotation.bounds.tolist() == list(range(0, 1201, 60))


@pytest.mark.parametrize(
    "invalid_arrays",
    [
        {"features": np.full((80, 3), np.nan)},
        {"features": np.ones(80)},
        {"picks": np.arange(79)},
        {"picks": 100 * np.arange(80)},
        {"user_summary": np.zeros((3, 1200))},
        {"user_summary": "text"},
        {"change_points": [[5, 1199]]},
    ],
)
def test_invalid_hdf5_group_is_single_reject(workspace, invalid_arrays):
    valid_arrays = {"features": np.eye(9), "gtscore": np.arange(9) / 9, "gtsummary": np.arange(9) > 7}
    listing = collect_test_source(
        workspace,
        "eccv16",
        write_files(
            workspace.root / "f",
            {"a.h5": encode_eccv16_h5({"a": create_eccv16_video(0) | invalid_arrays, "b": valid_arrays})},
        ),
        f_score_by="max",
    )
    assert [(reject.origin, reject.reason) for reject in listing.rejects] == [("a", "bad_label")]
    assert listing.annotated_videos[0].label.annotation.keyframes.sum() == 1


@pytest.mark.parametrize(("kind", "name"), [("eccv16", "a.h5"), ("tvsum", "ydata-tvsum50.mat"), ("tvsum", "anno.tsv")])
def test_damaged_annotation_file_is_reported(workspace, kind, name):
    with pytest.raises(AgelineError, match=name):
        collect_test_source(
            workspace,
            kind,
            write_files(
                workspace.root / "f", {name: encode_eccv16_h5({"a": create_eccv16_video(0)})[:999], "a.mp4": ""}
            ),
        )
