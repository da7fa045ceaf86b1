"""Installation from a fresh clone, a wheel and a Git URL."""

import hashlib
import itertools
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

from support.commands import commit_all_files, parse_executed_stages, read_method_scores, run_command
from support.files import read_directory_files, write_files
from support.paths import REAL_DATA_DIRECTORY, REPOSITORY_ROOT, TEST_MODELS_DIRECTORY, needs_real_data
from support.photos import decode_pil_image, encode_pil_image

pytestmark = pytest.mark.slow


@pytest.fixture
def repository_copy(tmp_path):
    """A new Git repository with the files of the working tree."""
    for name in run_command(
        REPOSITORY_ROOT, "git", "ls-files", "--cached", "--others", "--exclude-standard"
    ).splitlines():
        if (REPOSITORY_ROOT / name).exists():
            (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY_ROOT / name, tmp_path / "clone" / name, follow_symlinks=False)
    run_command(tmp_path / "clone", "git", "init", "--quiet")
    commit_all_files(tmp_path / "clone")
    return tmp_path / "clone"


def install_package(venv_directory, package):
    """Create a virtual environment with `package`, and return its `site-packages`."""
    run_command(venv_directory.parent, sys.executable, "-m", "venv", "--without-pip", venv_directory)
    site_packages = next(venv_directory.glob("lib/*/site-packages"))
    # This adds the dependencies without the editable checkout: Python does not process .pth files recursively.
    (site_packages / "dependencies.pth").write_text(str(Path(pytest.__file__).parents[1]))
    run_command(venv_directory, "uv", "pip", "install", "--python", venv_directory / "bin/python", "--no-deps", package)
    return site_packages


@pytest.fixture
def wheel(repository_copy, tmp_path):
    run_command(repository_copy, "uv", "build", "--out-dir", tmp_path / "dist")
    return next(tmp_path.glob("dist/*.whl"))


def test_git_install_has_same_files_as_wheel(repository_copy, wheel, tmp_path):
    wheel_files = read_directory_files(install_package(tmp_path / "wheel", wheel) / "ageline")
    assert (
        read_directory_files(install_package(tmp_path / "git", f"git+file://{repository_copy}") / "ageline")
        == wheel_files
    )
    assert "cli/line_plot.json" in wheel_files
    assert "usage: ageline" in run_command(tmp_path, tmp_path / "git/bin/ageline", "--help")


def test_installed_wheel_runs_demo(repository_copy, wheel, tmp_path):
    site_packages = install_package(tmp_path / "env", wheel)
    shutil.rmtree(repository_copy)
    python = tmp_path / "env/bin/python"
    assert str(site_packages) in run_command(
        tmp_path, python, "-c", "import ageline.datasets.faces as f; print(f.__file__)"
    )
    assert list(site_packages.glob("ageline/datasets/faces/ranges/*.npy"))
    run_command(tmp_path, python.with_name("ageline"), "init", "demo", "--sample")
    run_command(tmp_path / "demo", "dvc", "repro", PATH=f"{python.parent}{os.pathsep}{os.environ['PATH']}")
    scores = json.loads((tmp_path / "demo/metrics/dldl.json").read_text())["portraits"]
    assert scores["mae"] < scores["baseline_mae"] / 2


def create_mock_agfw_files():
    """Return UTKFace's tight crops at 128 px in AGFW-v2's layout, where file names repeat across directories."""
    files = {}
    counts = {}
    with tarfile.open(REAL_DATA_DIRECTORY / "UTKFace.tar.gz") as archive:
        for member in itertools.islice((member for member in archive if member.isfile()), 0, None, 16):
            age, gender = member.name.split("/")[-1].split("_")[:2]
            if 10 <= int(age) <= 94 and gender in ("0", "1"):
                age_min = min(int(age) // 5 * 5, 60)
                directory = f"{('male', 'female')[int(gender)]}/age_{age_min}_{94 if age_min == 60 else age_min + 4}"
                counts[directory] = counts.get(directory, 0) + 1
                image = decode_pil_image(archive.extractfile(member).read()).resize((128, 128))
                files[f"AGFW_cropped/cropped/128/{directory}/pic_{counts[directory]:04d}.png"] = encode_pil_image(
                    image, "PNG"
                )
    return files


@needs_real_data
def test_fresh_clone_scores_agfw_layout_archive(repository_copy, tmp_path, server):
    write_files(repository_copy / "data/raw/AGFW_cropped.zip", create_mock_agfw_files())
    server.routes["/FGNET.zip"] = (REAL_DATA_DIRECTORY / "FGNET.zip").read_bytes()
    server.routes["/buffalo_sc.zip"] = write_files(
        tmp_path / "pack.zip", read_directory_files(TEST_MODELS_DIRECTORY)
    ).read_bytes()
    pack_sha256 = hashlib.sha256(server.routes["/buffalo_sc.zip"]).hexdigest()
    params = (repository_copy / "params.yaml").read_text().replace("pack_sha256: null", f'pack_sha256: "{pack_sha256}"')
    for default_setting, reduced_value in (
        ("gallery_photos: 8000", "800"),
        ("epoch_photos: 1600", "80"),
        (" photos: 200", "8"),
    ):
        params = params.replace(default_setting, f"{default_setting.partition(':')[0]}: {reduced_value}")
    (repository_copy / "params.yaml").write_text(params)
    environment = {"AGELINE_FACE_MODELS": None, "HOME": str(tmp_path)}
    assert "Source utkface is skipped" in run_command(repository_copy, "dvc", "repro", **environment)
    dataset = read_method_scores(repository_copy, "dataset")
    dldl = read_method_scores(repository_copy, "dldl")
    assert dataset["agfw"]["kept"] > 0.97 * dataset["agfw"]["inputs"]
    assert dldl["agfw"]["mae"] < 0.7 * dldl["agfw"]["baseline_mae"]
    assert dldl["agfw"]["f_score"] > 3 * dldl["agfw"]["baseline_f_score"]
    assert dldl["agfw"]["n_mae"] < dldl["agfw"]["n"]
    assert read_method_scores(repository_copy, "aging")["photos"]["independent"]["age_shift_years"] > 10
    assert parse_executed_stages(run_command(repository_copy, "dvc", "repro", **environment)) == ["scan"]
    assert sorted(server.requested_paths) == ["/FGNET.zip", "/buffalo_sc.zip"]
