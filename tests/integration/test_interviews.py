"""Complete builds of `interviews` sources, on real speeches and a loopback site."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import webdataset
from ruamel.yaml import YAML

from ageline.datasets.shards.reader import ClipReader
from support.commands import parse_executed_stages, run_command
from support.files import read_directory_files, write_files
from support.paths import REAL_DATA_DIRECTORY, needs_real_data
from support.photos import load_fgnet_photos
from support.server import serve_mock_site
from support.videos import load_speech_frames, write_video
from support.web import encode_rgb_jpeg, serve_roster, serve_search, serve_wikipedia

pytestmark = needs_real_data
UPLOAD_DATE = "Fri, 01 May 2020 10:00:00 GMT"


def read_manifest_and_rejects(root):
    return (pd.read_parquet(root / f"data/dataset/{name}.parquet") for name in ("manifest", "rejects"))


@pytest.mark.slow
def test_real_speeches_get_ages_without_changing_photo_shards(tmp_path, prefect_api_url):
    write_files(
        tmp_path / "photos",
        {"090A50.JPG": encode_rgb_jpeg(load_speech_frames("Noem")[300])} | dict(list(load_fgnet_photos().items())[:20]),
    )
    (tmp_path / "params.yaml").write_text("sources:\n  photos: {kind: fgnet, path: photos}\n")
    run_command(tmp_path, "ageline", "build", PREFECT_API_URL=prefect_api_url)
    photos = read_directory_files(tmp_path / "data/dataset/faces")
    table = (
        (REAL_DATA_DIRECTORY / "clips/clips.csv").read_text().replace("Obama.mp4,Barack Obama", "Obama.mp4,B. H. Obama")
    )
    write_files(tmp_path / "clips", read_directory_files(REAL_DATA_DIRECTORY / "clips") | {"clips.csv": table})
    run_command(tmp_path, "ageline", "add", "clips", "clips/clips.csv", "--kind", "interviews")
    assert "clips of 7 of 10 people" in run_command(tmp_path, "ageline", "build", PREFECT_API_URL=prefect_api_url)
    assert read_directory_files(tmp_path / "data/dataset/faces") == photos

    manifest, rejects = read_manifest_and_rejects(tmp_path)
    clips = manifest[manifest["modality"] == "clips"]
    groups = manifest.set_index("origin")["group"]
    assert sorted(zip(clips["person"].str.split().str[-1], clips["age"], strict=True)) == [
        *(("Blunt", 70), ("Li", 39), ("Noem", 49), ("Obama", 49), ("Obama", 49), ("Obama", 59)),
        *(("Ocasio-Cortez", 31), ("Reagan", 78)),
    ]
    assert (clips["age_min"] == clips["age"] - 1).all()
    assert dict(zip(rejects["origin"], rejects["reason"], strict=True)) == {
        "trump.mp4": "several_faces",
        "May_5s.mp4": "too_short",
        "15_WRA_SteveDaines_000.mp4": "no_year",
    }
    assert groups["uncrop_Obama.mp4"] == groups["Obama_clip1.mp4"]
    assert groups["KristiNoem.mp4"] == groups["090A50.JPG"]

    clips_by_key = {clip["key"]: clip for clip in ClipReader(tmp_path / "data/dataset")}
    shards = sorted(map(str, tmp_path.glob("data/dataset/clips/*.tar")))
    for sample in webdataset.WebDataset(shards, shardshuffle=False).decode("rgb8"):
        frames = np.stack([sample[f"{index:04d}.jpg"] for index in range(sample["json"]["frames"])])
        assert frames.shape == (200, 224, 224, 3)
        assert np.abs(frames[-1].astype(int) - clips_by_key.pop(sample["__key__"])["frames"][-1]).mean() < 1
        assert [len(values) for values in sample["frames.json"].values()] == [200] * 3
        assert (
            ("reference0.jpg" in sample)
            == bool(sample["references.json"])
            == (sample["json"]["birth_year"] == 1961 and sample["json"]["age"] == 49)
        )
    assert not clips_by_key


@pytest.fixture(scope="module")
def web_build(tmp_path_factory, prefect_api_url):
    """A workspace after its first build, with one row for each outcome of a search or download."""
    root = tmp_path_factory.mktemp("web")
    with serve_mock_site() as site:
        for name in ("Noem", "reagan", "Blunt", "Daines", "feifei", "Obama_clip3"):
            site.routes[f"/{name}.mp4"] = write_video(root / "made.mp4", load_speech_frames(name)[:70]).read_bytes()
        site.routes["/copy.mp4"] = write_video(
            root / "made.mp4", load_speech_frames("Noem")[:70], crf="26"
        ).read_bytes()
        site.routes["/feifei.mp4"] = [503, site.routes["/feifei.mp4"]]
        other_results = [{"link": "/gone.mp4", "title": "1990"}, {"link": "/reagan.mp4", "title": "1990"}]
        results = {
            "found": [
                {"link": "/Daines.mp4", "pubDate": UPLOAD_DATE},
                *other_results,
                {"link": "/Noem.mp4", "title": "In 1990"},
            ],
            "undated": [{"link": "/Blunt.mp4", "title": "Best of 1999", "pubDate": UPLOAD_DATE}],
            "stranger": [{"link": f"/reagan.mp4?{index}", "title": "1990"} for index in range(7)],
        }
        serve_search(site, results)
        speech_by_person = {"A": "Noem", "B": "Blunt", "C": "Daines", "E": "Daines"}
        serve_wikipedia(
            site, {person: encode_rgb_jpeg(load_speech_frames(name)[-1]) for person, name in speech_by_person.items()}
        )
        rows = [
            *("A,1960,1990,,found", "B,1960,1990,,undated", "C,1960,1990,,stranger", "D,1960,1990,,obscure"),
            *("E,1960,1990,,nothing", f"F,1960,1995,{site.url}/feifei.mp4", f"G,1960,,{site.url}/Daines.mp4"),
            *(f"H,1960,1990,{site.url}/Daines.mp4?h,,{'0' * 64}", f"I,1960,1990,{site.url}/Obama_clip3.mp4,,,gone.jpg"),
            f"A,1960,1990,{site.url}/copy.mp4",
        ]
        run_command(root, "ageline", "init", ".")
        (root / "t.csv").write_text("person,birth_year,interview_year,url,query,sha256,reference\n" + "\n".join(rows))
        params = (
            (root / "params.yaml").read_text().replace("frames: 200", "frames: 60").replace("retries: 2", "retries: 0")
        )
        (root / "params.yaml").write_text(
            params.replace("sources: {}", "sources: {t: {kind: interviews, path: t.csv, max_loss: 1}}")
        )

        def run_repro():
            site.requested_paths.clear()
            return run_command(root, "dvc", "repro", "build", PREFECT_API_URL=prefect_api_url, AGELINE_MIRROR=site.url)

        output = run_repro()
        manifest, rejects = read_manifest_and_rejects(root)
        yield SimpleNamespace(
            root=root, site=site, run_repro=run_repro, output=output, manifest=manifest, rejects=rejects
        )


def test_each_row_gets_clip_with_age_or_reject_reason(web_build):
    clips = web_build.manifest.set_index("person")[["age", "age_min", "age_max", "age_basis"]].fillna(-1)
    assert dict(zip(clips.index, clips.to_numpy().tolist(), strict=True)) == {
        "A": [30, 29, 30, "described_year"],
        "B": [-1, 0, 60, "upload_date"],
        "I": [30, 29, 30, "declared_year"],
    }
    assert dict(
        zip(web_build.rejects["origin"].str.removeprefix(web_build.site.url), web_build.rejects["reason"], strict=True)
    ) == {
        **{"stranger": "wrong_person", "obscure": "no_reference", "nothing": "no_results"},
        **{"/feifei.mp4": "download_failed", "/Daines.mp4": "no_year", "/Daines.mp4?h": "bad_checksum"},
        "/copy.mp4": "near_duplicate",
    }
    for line in ("clips of 3 of 9 people", "B needs a year", "D needs a reference photo", "F needs another build"):
        assert line in web_build.output
    assert "A needs" not in web_build.output


def test_pins_record_search_results_and_license(web_build):
    pins = YAML().load(web_build.root / "sources/t.pins.yaml")
    assert [result["url"].split("/")[-1] for result in pins["searches"]["found"]] == [
        "Noem.mp4",
        "gone.mp4",
        "reagan.mp4",
        "Daines.mp4",
    ]
    assert len(pins["searches"]["stranger"]) == 5
    assert [pins["references"]["A"][field] for field in ("licence", "author", "year")] == ["CC BY 4.0", "A & B", 2026]
    clips = ClipReader(web_build.root / "data/dataset")
    row = clips.records["person"].to_pylist().index("A")
    assert json.loads(clips.files[row]["references.json"].read())[0]["licence"] == "CC BY 4.0"
    assert "sources/t.pins.yaml" in run_command(web_build.root, "git", "status", "--porcelain", "--untracked-files=all")


@pytest.mark.slow
def test_transient_failure_is_retried_once_and_edited_pins_apply(web_build):
    assert json.loads((web_build.root / "sources.lock.json").read_text())["waiting"] == {"t": 1}
    assert "clips of 4 of 9 people" in web_build.run_repro()
    assert {path for path in web_build.site.requested_paths if ".mp4" in path or ".jpg" in path} == {"/feifei.mp4"}
    assert parse_executed_stages(web_build.run_repro()) == ["scan"]
    pins_path = web_build.root / "sources/t.pins.yaml"
    pins_path.write_text(pins_path.read_text().replace("year: 1999", "year: 1990  # Said at 0:12."))
    assert "Cut 0 videos" in web_build.run_repro()
    assert next(read_manifest_and_rejects(web_build.root)).set_index("person").loc["B", "age"] == 30
    assert "# Said at 0:12." in pins_path.read_text()
    pins_path.write_text(pins_path.read_text().replace("title:", "titel:"))
    assert "did you mean 'title'" in run_command(web_build.root, "ageline", "build", expect_failure=True)


@pytest.mark.slow
def test_roster_yields_100_clips_and_rebuild_downloads_nothing(tmp_path, server, prefect_api_url):
    serve_roster(server, tmp_path / "made")
    (tmp_path / "params.yaml").write_text("clean: {remove_duplicates: false}\n")
    run_command(tmp_path, "ageline", "add", "celebs", "--roster")
    assert "clips of 100 of 100 people" in run_command(tmp_path, "ageline", "build", PREFECT_API_URL=prefect_api_url)
    clips = ClipReader(tmp_path / "data/dataset")
    before = read_directory_files(tmp_path / "data")
    assert [len(clips.list_frames(row)) for row in range(len(clips))] == [200] * 100
    assert len(set(clips.records["sha256"].to_pylist())) == 100
    server.requested_paths.clear()
    for cache_path in tmp_path.glob(".cache/clips/*/*"):
        cache_path.unlink()
    run_command(tmp_path, "ageline", "build", "--workers", 1, PREFECT_API_URL=prefect_api_url)
    assert server.requested_paths == []
    assert read_directory_files(tmp_path / "data") == before


@pytest.mark.slow
def test_forget_erases_all_bytes_of_speaker_or_reference_photo(tmp_path, server, prefect_api_url):
    """A's video is a search result, and B's is local. Each has a reference photo; B's row also lists someone else's."""
    server.routes["/a.mp4"] = write_video(tmp_path / "raw/a.mp4", load_speech_frames("Noem")[:70]).read_bytes()
    serve_search(server, {"found": [{"link": "/a.mp4", "title": "In 1990"}]})
    serve_wikipedia(server, {"A": encode_rgb_jpeg(load_speech_frames("Noem")[-1])})
    write_video(tmp_path / "raw/b.mp4", load_speech_frames("Blunt")[:70])
    table = "person,birth_year,interview_year,file,query,reference\nA,1960,1990,,found,\n"
    table += "B,1950,1990,b.mp4,,stranger.jpg;b.jpg\n"
    params = "sources: {t: {kind: interviews, path: raw/t.csv}}\nclips: {frames: 60}\n"
    write_files(
        tmp_path,
        {"raw/t.csv": table, "raw/b.jpg": encode_rgb_jpeg(load_speech_frames("Blunt")[-1]), "params.yaml": params},
    )
    write_files(tmp_path, {"raw/stranger.jpg": load_fgnet_photos()["001A22.JPG"]})

    def build_clip_images():
        run_command(tmp_path, "ageline", "build", PREFECT_API_URL=prefect_api_url)
        clips = ClipReader(tmp_path / "data/dataset")
        return {
            person: {name: file_slice.read() for name, file_slice in files.items() if name.endswith(".jpg")}
            for person, files in zip(clips.records["person"].to_pylist(), clips.files, strict=True)
        }

    def find_directories_containing(*contents):
        files = read_directory_files(tmp_path / "data") | read_directory_files(tmp_path / ".cache")
        return {
            name.split("/")[0] for name, data in files.items() if any(content[-300:] in data for content in contents)
        }

    images_by_person = build_clip_images()
    assert [name for name in images_by_person["B"] if name.startswith("reference")] == ["reference0.jpg"]
    forgotten_contents = (*images_by_person["A"].values(), server.routes["/a.mp4"], server.routes["/Photo_0.jpg"])
    assert find_directories_containing(*forgotten_contents) == {"dataset", "clips", "crops", "downloads"}
    run_command(tmp_path, "ageline", "forget", "A")
    assert find_directories_containing(*forgotten_contents) == set()
    server.requested_paths.clear()
    assert build_clip_images() == {"B": images_by_person["B"]}
    assert (find_directories_containing(*forgotten_contents), server.requested_paths) == (set(), [])

    reference = images_by_person["B"].pop("reference0.jpg")
    assert "Removed 0 samples" in run_command(tmp_path, "ageline", "forget", "raw/b.jpg")
    assert len(ClipReader(tmp_path / "data/dataset")) == 1
    assert find_directories_containing(reference) == set()
    (tmp_path / "raw/t.csv").write_text(table.replace("stranger.jpg;", ""))  # As the only reference, it rejects B.
    assert build_clip_images() == {"B": images_by_person["B"]}
    assert find_directories_containing(reference) == set()
