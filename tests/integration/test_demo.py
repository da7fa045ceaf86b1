"""A complete `dvc repro` on the synthetic sample, as in `make demo`."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.io import loadmat

from ageline.datasets.faces.timm_backend import load_timm_model
from ageline.datasets.video.decoder import read_frames
from ageline.reports.diff.scores import create_score_function
from ageline.reports.method_results import load_sample_results
from ageline.schemas.methods.base import get_nested_value
from ageline.schemas.methods.registry import METHOD_NAMES, list_methods
from ageline.schemas.params import load_params, parse_params
from ageline.schemas.workspace import Workspace
from ageline.training.stages import run_stage
from support.commands import commit_all_files, parse_executed_stages, read_method_scores, run_command
from support.files import read_directory_files
from support.paths import REPOSITORY_ROOT
from support.videos import create_file_slice, write_video, write_video_with_audio


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    root = directory / "my wörkspace"
    log_path = directory / "connections.txt"
    environment = {
        "PYTHONPATH": str(REPOSITORY_ROOT / "tests/support/connection_logger"),
        "CONNECTION_LOG_PATH": str(log_path),
        "AGELINE_FACE_MODELS": "",
    }
    environment |= dict.fromkeys(("CI", "DO_NOT_TRACK", "DVC_NO_ANALYTICS", "GX_ANALYTICS_ENABLED"), None)
    run_command(directory, "ageline", "init", root, "--sample", **environment)
    params = load_params(root / "params.yaml")
    for network in {params.faces.network, params.dsn.network, params.aging.synthesis.network}:
        load_timm_model(network)  # Only these weights may be downloaded, so cache them before the run.
    output = run_command(root, "dvc", "repro", **environment)
    commit_all_files(root)
    return SimpleNamespace(root=root, output=output, connections=log_path.read_text())


@pytest.fixture
def demo_copy(demo, tmp_path):
    """A copy for tests that modify the workspace. The other tests share `demo`, and may run in any order."""
    return shutil.copytree(demo.root, tmp_path / "copy", symlinks=True)


def link_dataset(demo_root, root):
    """Share only the shards, so that a stage in `root` does not overwrite the demo's predictions."""
    (root / "data").mkdir()
    (root / "data/dataset").symlink_to(demo_root / "data/dataset")


def test_repro_opens_no_connection_and_logs_no_library_noise(demo):
    assert demo.connections == ""
    for fragment in ("prefect", "Flow run", "Task run", "Calculating Metrics", "Warning", "Error"):
        assert fragment not in demo.output


def test_only_injected_faults_are_rejected(demo):
    rejects = pd.read_parquet(demo.root / "data/dataset/rejects.parquet")
    assert len(set(rejects["reason"])) >= 10
    assert all(origin.startswith(reason) for origin, reason in zip(rejects["origin"], rejects["reason"], strict=True))


def test_dvc_metrics_show_headline_scores_of_every_method(demo):
    metrics_by_file = json.loads(run_command(demo.root, "dvc", "metrics", "show", "--json"))[""]["data"]
    for method in list_methods():
        headlines = method.select_headlines(read_method_scores(demo.root, method.name))
        assert metrics_by_file[f"metrics/{method.name}.json"]["data"] == headlines != {}
    assert 60 < len(run_command(demo.root, "dvc", "metrics", "diff", "--all").splitlines()) <= 120


def test_age_scores_beat_baselines(demo):
    dataset = read_method_scores(demo.root, "dataset")
    dldl = read_method_scores(demo.root, "dldl")
    tables = {"kept": "manifest", "rejected": "rejects"}
    for key, name in tables.items():
        assert dataset["all"][key] == len(pd.read_parquet(demo.root / f"data/dataset/{name}.parquet"))
    assert (dldl["portraits"]["n"], dldl["albums"]["n"]) == (dataset["portraits"]["test"], dataset["albums"]["kept"])
    assert dldl["talks"]["n"] == dataset["talks"]["kept"] == 4
    assert 0 < dldl["talks"]["spread_years"] < 5
    assert dldl["talks"]["mae"] < dldl["talks"]["baseline_mae"] / 2
    for scores in (dldl["portraits"], dldl["albums"]):
        assert scores["mae_low"] < scores["mae"] < scores["mae_high"] < scores["baseline_mae"] / 2
        assert scores["f_score"] > scores["baseline_f_score"]


def test_supported_transfer_is_scored(demo):
    ((name, scores),) = read_method_scores(demo.root, "dcp").items()
    assert name == "male_to_female"
    assert scores["mae"] < scores["baseline_mae"] / 2


def test_summaries_of_both_video_sources_beat_random(demo):
    scores_by_source = read_method_scores(demo.root, "dsn")
    assert {name: scores["n"] for name, scores in scores_by_source.items()} == {"outings": 8, "stories": 10}
    for scores in scores_by_source.values():
        assert scores["supervised"]["over_random"] > 0
        assert min(scores[name]["kendall_low"] for name in ("supervised", "unsupervised")) > 0.2


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["augmented", "transfer"])
def test_cross_source_summary_training_beats_random(demo, tmp_path, setting):
    link_dataset(demo.root, tmp_path)
    (tmp_path / ".cache").symlink_to(demo.root / ".cache")
    short_training = {"epochs": 2, "members": 1}
    dsn_settings = {
        **load_params(demo.root / "params.yaml").dsn.model_dump(include={"network", "input_px"}),
        "setting": setting,
        "paper": short_training,
        "unsupervised": short_training,
    }
    for step in ("train", "evaluate"):
        run_stage(Workspace(tmp_path), parse_params({"dsn": dsn_settings}), "dsn", step)
    model_metadata = json.loads((tmp_path / "models/dsn/model.json").read_text())
    scores = read_method_scores(tmp_path, "dsn")
    sources = ["outings", "stories"] if setting == "augmented" else ["outings"]
    training_videos = pd.read_parquet(demo.root / "data/dataset/manifest.parquet").query(
        f"source in {sources} and split != 'test'"
    )
    assert model_metadata["sources"]["stories"]["videos"] == len(training_videos)
    assert min(scores[name]["supervised"]["kendall"] for name in ("stories", "outings")) > 0.3


def test_summarize_selects_annotated_shots_with_audio(demo, tmp_path):
    """The policy is trained on `stories`, which does not contain this video."""
    outings = demo.root / "data/raw/sample/outings"
    frames = list(read_frames(create_file_slice(outings / "videos/outing_0.mp4")))
    annotation = loadmat(outings / "GT/outing_0.mat")
    frames = [frames[4 * index // 25].get_pixels() for index in range(25 * len(frames) // 4)]
    video = write_video_with_audio(tmp_path / "$my é.mp4", frames)
    output_path = tmp_path / "new/short.mp4"
    assert run_command(demo.root, "ageline", "summarize", video, "-o", output_path).startswith("Kept ")
    shot_list = json.loads(output_path.with_suffix(".json").read_text())
    best_shot = max(shot_list["shots"], key=lambda shot: shot["score"])
    assert annotation["user_score"][int(24 * best_shot["key_frame_s"])].mean() > 0.5 > annotation["user_score"].mean()
    with av.open(str(output_path)) as container, Image.open(output_path.with_suffix(".png")) as image:
        durations_s = [float(stream.duration * stream.time_base) for stream in container.streams]
        assert image.width > 1000
    assert durations_s == pytest.approx([shot_list["summary_s"]] * 2, abs=0.05)
    assert shot_list["summary_s"] <= 0.15 * shot_list["duration_s"] == 0.15 * (len(frames) / 25)

    before = read_directory_files(tmp_path)
    for arguments, message in (
        ((video, "-o", output_path), "--overwrite"),
        ((video, "-o", video, "--overwrite"), "the input itself"),
        (("params.yaml", "-o", output_path, "--overwrite"), "not in a supported video format"),
        ((video, "-o", output_path, "--overwrite", "--source", "talks"), "Available sources: outings, stories"),
    ):
        assert message in run_command(demo.root, "ageline", "summarize", *arguments, expect_failure=True)
    assert read_directory_files(tmp_path) == before


def test_match_separates_people_and_ranks_gallery(demo, tmp_path):
    scores = read_method_scores(demo.root, "can")
    assert min(scores[source]["deep"]["auc"] for source in ("albums", "portraits")) > 75
    albums = demo.root / "data/raw/sample/albums"
    for path in albums.glob("p100*.jpg"):
        shutil.copy(path, tmp_path)
    (tmp_path / "cut.jpg").write_text("not a photo")
    probe = sorted(tmp_path.glob("p1001_*.jpg"))[3]
    output = run_command(demo.root, "ageline", "match", probe, "--gallery", tmp_path, "--json", expect_failure=True)
    best, *_, worst, unreadable = json.loads(output[output.index("[") :])
    assert Path(best["file"]).name.startswith("p1001_")
    assert best["file"] != str(probe)
    assert best["log_odds"] > 0 > worst["log_odds"]
    gallery_size = len(list(tmp_path.glob("p*.jpg"))) - 1
    assert best["probability"] == pytest.approx(1 / (1 + gallery_size * np.exp(-best["log_odds"])), abs=1e-3)
    assert "not an image" in unreadable["error"]
    reverse_match = json.loads(run_command(demo.root, "ageline", "match", best["file"], probe, "--json"))
    assert reverse_match["log_odds"] == pytest.approx(best["log_odds"], abs=0.01)
    assert "cut.jpg: unreadable" in run_command(
        demo.root, "ageline", "match", probe, tmp_path / "cut.jpg", expect_failure=True
    )
    assert "blurred" in run_command(
        demo.root, "ageline", "match", probe, albums.parent / "portraits/blurred.jpg", expect_failure=True
    )


def test_every_aging_variant_is_scored_and_rendered(demo):
    aging_scores = read_method_scores(demo.root, "aging")
    assert (aging_scores["n"], aging_scores["people"], aging_scores["photos"]["n"]) == (2, 2, 12)
    for scores, variants in ((aging_scores, ("frozen", "smoothed", "policy")), (aging_scores["photos"], ())):
        for name in ("independent", "fast", *variants):
            assert scores[name]["age_shift_years"] > 1
            assert scores[name]["mae"] < scores["unchanged"]["mae"]
    assert 1 < aging_scores["fast"]["flicker"] < aging_scores["policy"]["flicker"]
    assert (
        aging_scores["frozen"]["inconsistency"]
        < aging_scores["smoothed"]["inconsistency"]
        < aging_scores["independent"]["inconsistency"]
    )
    assert len(list((demo.root / "data/aging-strips").glob("*.png"))) == 2 + 2


def test_age_edits_only_face_region_on_both_paths(demo, tmp_path):
    photo = min((demo.root / "data/raw/sample/albums").glob("p1001_[23]*.jpg"))
    for options in ((), ("--exact", "--gender", "female")):
        output_path = tmp_path / f"{len(options)}.png"
        assert "estimated" in run_command(demo.root, "ageline", "age", photo, "--to", "60", "-o", output_path, *options)
        with Image.open(photo) as before, Image.open(output_path) as after:
            assert 0.02 < (np.asarray(before) != np.asarray(after)).mean() < 0.6


def test_report_is_complete_and_no_faces_report_has_no_identifiers(demo, tmp_path):
    page = (demo.root / "data/report.html").read_text()
    for fragment, count in (("<video", 4), ('class="strip"', 4), ('class="timeline"', 6), ("Published results", 5)):
        assert page.count(fragment) == count
    assert page.count("No image") == 2  # The missing file, and the unreadable one.
    assert "Not evaluated" not in page
    run_command(demo.root, "ageline", "report", "--no-faces", "-o", tmp_path / "safe.html")
    anonymous_page = (tmp_path / "safe.html").read_text()
    manifest, rejects = (
        pd.read_parquet(demo.root / f"data/dataset/{name}.parquet") for name in ("manifest", "rejects")
    )
    names = {*manifest["origin"], *manifest["person"].dropna(), *manifest["key"], *rejects["origin"], "base64"}
    assert [name for name in names if name in anonymous_page] == []
    assert f"{read_method_scores(demo.root, 'dldl')['portraits']['mae']:.2f}" in anonymous_page
    assert ".html" in run_command(demo.root, "ageline", "report", "-o", "params.yaml", expect_failure=True)


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_model_cards_list_errors_by_group(demo, method):
    card = (demo.root / f"models/{method}.md").read_text()
    assert f"\n| {'fold' if method == 'dsn' else 'age'} | " in card
    assert "## Limitations" in card


def test_headline_scores_are_reproducible_from_committed_samples(demo):
    for method in list_methods():
        for title, scores in method.split_test_sets(read_method_scores(demo.root, method.name)).items():
            for headline in (metric for metric in method.metrics if get_nested_value(scores, metric.name) is not None):
                rows = load_sample_results(Workspace(demo.root), method.name, title, headline)
                recomputed_score = create_score_function(headline.statistic, rows)(np.ones(len(rows)))
                assert recomputed_score == pytest.approx(get_nested_value(scores, headline.name), abs=0.01)
    assert "unchanged." in run_command(demo.root, "ageline", "diff", "--check")


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_predictions_join_to_manifest(demo, method):
    predictions = pd.read_parquet(demo.root / f"data/predictions/{method}.parquet")
    manifest = pd.read_parquet(demo.root / "data/dataset/manifest.parquet")
    assert set(predictions) & set(manifest) == {"key"}
    assert len(predictions.merge(manifest, on="key")) == len(predictions) > 0
    assert set(predictions) - set(predictions.dropna(axis=1, how="all")) <= {"reference_cosine"}


def test_dldl_predictions_get_its_scores_as_outside_table(demo, tmp_path):
    link_dataset(demo.root, tmp_path)
    shutil.copy(demo.root / "params.yaml", tmp_path)
    table_path = demo.root / "data/predictions/dldl.parquet"
    run_command(tmp_path, "ageline", "evaluate", "--predictions", table_path, "--name", "again")
    expected = read_method_scores(demo.root, "dldl")
    scores = read_method_scores(tmp_path, "again")
    assert scores.keys() == expected.keys()
    assert all(scores[source].items() <= expected[source].items() for source in scores)


def test_git_tracks_no_data_or_models(demo):
    assert not [
        name
        for name in run_command(demo.root, "git", "ls-files").split("\n")
        if name.startswith(("data", "models", ".cache"))
    ]


def test_metrics_contain_no_group_name(demo):
    """A group's name is a hash of its person's name."""
    text = b"".join(read_directory_files(demo.root / "metrics").values()).decode()
    groups = set(pd.read_parquet(demo.root / "data/dataset/manifest.parquet")["group"])
    assert not [group for group in groups if group[:10] in text]


def test_unchanged_workspace_reruns_only_scan(demo):
    assert parse_executed_stages(run_command(demo.root, "dvc", "repro")) == ["scan"]
    assert run_command(demo.root, "git", "status", "--porcelain") == ""


def test_predict_returns_intervals_and_continues_after_bad_file(demo):
    files = sorted((demo.root / "data/raw/sample/albums").glob("p1001_*.jpg"))
    predictions = json.loads(run_command(demo.root, "ageline", "predict", "--json", *files))
    for result in predictions:
        (face,) = result["faces"]
        assert face["age_low"] <= face["age"] <= face["age_high"] < face["age_low"] + 30
        assert abs(face["age"] - int(Path(result["file"]).stem[-2:])) < 15
    table = run_command(demo.root, "ageline", "predict", "params.yaml", files[0], expect_failure=True)
    assert "not an image" in table
    assert f"  {predictions[0]['faces'][0]['age']:g}  " in table


def test_pulled_clone_reruns_only_scan(demo_copy, tmp_path):
    for directory in (demo_copy, tmp_path / "clone"):
        if not directory.exists():
            run_command(tmp_path, "git", "clone", "--quiet", demo_copy, directory)
        run_command(directory, "dvc", "remote", "add", "--local", "--default", "store", tmp_path / "store")
        run_command(directory, "dvc", "push" if directory == demo_copy else "pull")
    assert parse_executed_stages(run_command(tmp_path / "clone", "dvc", "repro")) == ["scan"]
    assert read_directory_files(tmp_path / "clone/models") == read_directory_files(demo_copy / "models")


@pytest.mark.slow
def test_new_video_retrains_no_photo_model(demo_copy):
    table = demo_copy / "data/raw/sample/talks/talks.csv"
    header, first_row, *other_rows = table.read_text().splitlines()
    table.write_text(
        "\n".join([header, first_row, *other_rows, first_row.replace("p2019", "p3000").replace("talk_19", "new")])
    )
    frames = [frame.get_pixels() // 2 + 60 for frame in read_frames(create_file_slice(table.with_name("talk_19.mp4")))]
    write_video(table.with_name("new.mp4"), frames)
    output = run_command(
        demo_copy, "dvc", "repro", *(f"evaluate-{method}" for method in METHOD_NAMES if method != "aging")
    )
    assert parse_executed_stages(output) == ["scan", "build", "evaluate-dldl"]
    stale_stages = json.loads(run_command(demo_copy, "dvc", "status", "--json", "dvc.yaml"))
    assert set(stale_stages) == {"scan", "train-aging", "evaluate-aging", "report"}
    assert "Cut 1 videos" in output


@pytest.mark.slow
def test_training_setting_reruns_only_its_model(demo_copy):
    git_identity = {
        f"GIT_{role}_{field}": "test@example.invalid" for role in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")
    }
    output = run_command(demo_copy, "dvc", "exp", "run", "-S", "dldl.epochs=2", "evaluate-dldl", **git_identity)
    assert parse_executed_stages(output) == ["scan", "train-dldl", "evaluate-dldl"]
    assert "Computing features" not in output
    assert "portraits.mae" in run_command(demo_copy, "dvc", "metrics", "diff")
    plots = json.loads(run_command(demo_copy, "dvc", "plots", "diff", "--json"))["data"]
    (curve,) = (plot[0] for name, plot in plots.items() if name.endswith("member0/val_mae.tsv"))
    assert len(curve["content"]["data"]["values"]) == 12 + 2
    (by_age,) = plots["metrics/detail/dldl/by_age.json"]
    assert {point["rev"] for point in by_age["content"]["data"]["values"]} == {"workspace", "HEAD"}


@pytest.mark.slow
def test_workspace_without_sources_succeeds_with_empty_metrics(tmp_path):
    run_command(tmp_path, "ageline", "init", ".")
    assert "It needs face photos" in run_command(tmp_path, "dvc", "repro")
    assert "study needs face photos" in run_command(tmp_path, "dvc", "repro", "studies/dvc.yaml")
    for name in (f"{directory}/{method}" for directory in ("metrics", "studies") for method in METHOD_NAMES):
        assert json.loads((tmp_path / f"{name}.json").read_text()) == {}
