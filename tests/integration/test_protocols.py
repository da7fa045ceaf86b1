"""Official splits, extra columns and unlabelled photos, from `add` to the shards, and DVC's stages for own models."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFilter

from ageline.datasets.shards.reader import ShardReader
from support.builds import run_build_command
from support.commands import commit_all_files, parse_executed_stages, read_method_scores, run_command
from support.drawn import create_synthetic_workspace
from support.files import read_directory_files, write_files
from support.paths import REPOSITORY_ROOT
from support.photos import create_dissimilar_photos, decode_pil_image, encode_pil_image

GIT_IDENTITY = {
    f"GIT_{role}_{field}": "test@example.invalid" for role in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")
}


def test_official_split_extra_columns_and_each_face_are_built_and_carried_over(workspace, prefect_api_url):
    root = workspace.root
    photos = create_dissimilar_photos()[:4]
    images = [decode_pil_image(photo).convert("RGB") for photo in photos]
    files = {
        "train/a.jpg": photos[0],
        "train/copy.jpg": photos[1],
        "test/b.jpg": photos[1],
        "test/blurred.jpg": encode_pil_image(images[1].filter(ImageFilter.GaussianBlur(7))),
        "test/empty.jpg": encode_pil_image(Image.new("RGB", (99, 99))),
    }
    table = "file,age,Apparent age\n" + "".join(f"{name},30,3{index}.5\n" for index, name in enumerate(files))
    write_files(root / "set", files | {"t.csv": table})
    group_photo = Image.fromarray(np.hstack([image.resize(images[2].size) for image in images[2:]]))
    write_files(root / "album", {"group.jpg": encode_pil_image(group_photo)})
    output = run_command(root, "ageline", "add", "set", "set", "--extra-column", "apparent age")
    assert "Split: 2 train, 3 test." in output
    run_command(root, "ageline", "add", "album", "album", "--each-face")
    workspace.params_path.write_text(
        workspace.params_path.read_text().replace("path: set", "path: set\n    max_loss: 0.5")
    )
    run_build_command(root, prefect_api_url, "--workers", 1)

    manifest = pd.read_parquet(root / "data/dataset/manifest.parquet")
    assert sorted(manifest.query("source == 'set'")[["origin", "split", "apparent_age"]].to_numpy().tolist()) == [
        ["test/b.jpg", "test", 32.5],
        ["test/blurred.jpg", "test", 33.5],
        ["train/a.jpg", "train", 30.5],
    ]
    album = manifest.query("source == 'album'")
    assert (len(album), album["group"].nunique(), set(album["age_basis"])) == (2, 1, {"unknown"})
    records = ShardReader(workspace.dataset_directory).records.to_pandas()
    pd.testing.assert_frame_equal(*(table.set_index("key").sort_index() for table in (records, manifest)))
    rejects = pd.read_parquet(root / "data/dataset/rejects.parquet")
    assert rejects[["origin", "reason", "split"]].to_numpy().tolist() == [
        ["test/empty.jpg", "no_face", "test"],
        ["train/copy.jpg", "leak", "train"],
    ]
    assert json.loads((root / "metrics/dataset.json").read_text())["set"] == {"kept": 3, "rejected": 2, "leaks": 1}

    published_files = read_directory_files(workspace.dataset_directory)
    for name in ("set", "album"):
        shutil.rmtree(root / name)
    run_build_command(root, prefect_api_url, "--workers", 1)
    assert read_directory_files(workspace.dataset_directory) == published_files


@pytest.mark.slow
def test_declared_predictions_and_experiments_run_without_built_in_methods(tmp_path, prefect_api_url):
    root = tmp_path / "workspace"
    run_command(tmp_path, "ageline", "init", root, "--methods", "none")
    create_synthetic_workspace(root / "data")
    params_text = (root / "data/params.yaml").read_text().replace("path: raw", "path: data/raw")
    (root / "data/params.yaml").unlink()
    method_code = (REPOSITORY_ROOT / "docs/own-models.md").read_text().split("```python\n")[1].partition("```")[0]
    write_files(root, {"params.yaml": f"{params_text}methods: []\n", "methods/ridge.py": method_code})

    def run(*command, **options):
        return run_command(root, *command, PREFECT_API_URL=prefect_api_url, **GIT_IDENTITY, **options)

    def replace_setting(old, new):
        (root / "params.yaml").write_text((root / "params.yaml").read_text().replace(old, new))

    run("ageline", "upgrade")
    assert parse_executed_stages(run("dvc", "repro")) == ["scan", "build", "report"]
    manifest = pd.read_parquet(root / "data/dataset/manifest.parquet").query("modality == 'faces'")
    manifest[["key"]].assign(age=manifest["age"] + 1, out_of_fold=True).to_csv(root / "my ages.csv")
    replace_setting("predictions: {}", "predictions: {mine: my ages.csv}")
    replace_setting("methods: []", "methods: [ridge]")
    assert "Run `ageline upgrade`" in run("dvc", "repro", expect_failure=True)
    run("ageline", "upgrade")
    stages = parse_executed_stages(run("dvc", "repro"))
    assert (set(stages[1:-1]), stages[-1]) == ({"train-ridge", "evaluate-ridge", "predictions@mine"}, "report")
    assert 'id="mine"' in (root / "data/report.html").read_text()
    assert "WARNING" not in run("dvc", "plots", "show")
    commit_all_files(root)
    run("ageline", "diff", "--check")

    output = run("dvc", "exp", "run", "--temp", "--name", "trial", "-S", "shards.samples=2", "-S", "ridge.penalty=99")
    assert "Aligning 0 of" in output
    assert "is absent" not in output
    run("dvc", "exp", "run", "--queue", "--name", "queued", "-S", "ridge.penalty=0.01")
    run("dvc", "exp", "run", "--run-all")
    for name in ("trial", "queued"):
        output = run("ageline", "diff", "HEAD", name)
        assert "ridge.penalty" in output
        assert "stale" not in output
        assert "Samples\n  No change." in output
    assert run("git", "status", "--porcelain") == ""

    manifest[["key"]].assign(age=99, out_of_fold=True).to_csv(root / "my ages.csv")
    assert "my ages.csv changed" in run("ageline", "diff", "--check", expect_failure=True)
    run("dvc", "repro")
    assert read_method_scores(root, "mine")["named"]["mae"] == 74
    assert "Regression" in run("ageline", "diff", "--check", expect_failure=True)
