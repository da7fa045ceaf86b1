"""Which edits of the source tree invalidate the data caches."""

import re

import pytest

from support.commands import run_command
from support.drawn import create_synthetic_workspace
from support.source_tree import copy_source_tree


@pytest.mark.slow
def test_rename_and_move_recompute_nothing_but_new_calibration_does(tmp_path):
    source_root = copy_source_tree(tmp_path)
    root = create_synthetic_workspace(tmp_path / "workspace")

    def build_and_train():
        """Return the modification time of each cached crop pack and feature file."""
        run_command(root, "ageline", "build", PYTHONPATH=str(tmp_path))
        run_command(root, "ageline", "train", "dldl", PYTHONPATH=str(tmp_path))
        paths = (*root.glob(".cache/crops/*/*.pack"), *root.glob(".cache/features/*/*.npz"))
        return {path: path.stat().st_mtime_ns for path in paths}

    cached_files = build_and_train()
    assert {path.suffix for path in cached_files} == {".pack", ".npz"}

    (source_root / "datasets/faces/aligner.py").rename(source_root / "datasets/faces/moved.py")
    for path in source_root.rglob("*.py"):
        text = re.sub(r"(from \S*\.)aligner import", r"\1moved import", path.read_text())
        path.write_text(text.replace("PhotoAligner", "RenamedAligner").replace("FeatureExtractor", "RenamedExtractor"))
    assert build_and_train() == cached_files

    (source_root / "datasets/faces/ranges/new.npy").write_bytes(b"calibration")
    assert {path.suffix for path in build_and_train().keys() - cached_files} == {".pack"}
