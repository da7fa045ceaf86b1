"""The paths of the files and directories in a workspace."""

import os
from dataclasses import dataclass
from pathlib import Path

from .errors import AgelineError


@dataclass(frozen=True)
class Workspace:
    """A directory that contains `params.yaml`."""

    root: Path

    @classmethod
    def find(cls) -> Workspace:
        """Return the nearest workspace that contains the working directory."""
        working_directory = Path.cwd()
        for directory in (working_directory, *working_directory.parents):
            if (directory / "params.yaml").is_file():
                return cls(directory)
        raise AgelineError(
            "The working directory is not in a workspace: neither it nor a parent has a params.yaml. "
            "Create one with `ageline init DIR`."
        )

    @property
    def main_root(self) -> Path:
        """The root of the workspace whose raw files, downloads and cache this one uses.

        It is `root`, except in the temporary checkout of `dvc exp run --temp` or `--queue`, which lacks ignored files.
        """
        dvc_root = os.environ.get("DVC_ROOT")
        if dvc_root and self.root.is_relative_to(Path(dvc_root, ".dvc", "tmp")):
            checkout = next(path for path in (self.root, *self.root.parents) if (path / ".dvc").is_dir())
            return Path(dvc_root) / self.root.relative_to(checkout)
        return self.root

    @property
    def params_path(self) -> Path:
        return self.root / "params.yaml"

    @property
    def source_lock_path(self) -> Path:
        return self.root / "sources.lock.json"

    @property
    def cache_directory(self) -> Path:
        return self.main_root / ".cache"

    @property
    def downloads_directory(self) -> Path:
        """Downloads are stored outside the cache, because a URL may never be available again."""
        return self.main_root / "data" / "downloads"

    @property
    def dataset_directory(self) -> Path:
        return self.root / "data" / "dataset"

    @property
    def failed_rejects_path(self) -> Path:
        return self.root / "data" / "failed-build" / "rejects.parquet"

    @property
    def corrections_path(self) -> Path:
        return self.root / "corrections.csv"

    @property
    def denylist_path(self) -> Path:
        return self.root / "forgotten.txt"

    @property
    def kinds_directory(self) -> Path:
        return self.root / "kinds"

    @property
    def methods_directory(self) -> Path:
        return self.root / "methods"

    def get_roster_path(self, source_name: str) -> Path:
        return self.root / "sources" / f"{source_name}.csv"

    def get_pins_path(self, source_name: str) -> Path:
        return self.root / "sources" / f"{source_name}.pins.yaml"

    def get_model_directory(self, method: str) -> Path:
        return self.root / "models" / method

    def get_metrics_path(self, name: str) -> Path:
        return self.root / "metrics" / f"{name}.json"

    def get_detail_directory(self, name: str) -> Path:
        return self.root / "metrics" / "detail" / name

    def get_scores_path(self, name: str) -> Path:
        """Return the path of all scores; the file at `get_metrics_path` has only the headline scores."""
        return self.get_detail_directory(name) / "scores.json"

    def get_model_card_path(self, method: str) -> Path:
        return self.root / "models" / f"{method}.md"

    def get_curves_directory(self, method: str) -> Path:
        return self.get_detail_directory(f"{method}-curves")

    def get_study_path(self, name: str) -> Path:
        return self.root / "studies" / f"{name}.json"

    @property
    def predictions_directory(self) -> Path:
        return self.root / "data" / "predictions"

    def get_predictions_path(self, method: str) -> Path:
        return self.predictions_directory / f"{method}.parquet"

    @property
    def aging_strips_directory(self) -> Path:
        return self.root / "data" / "aging-strips"

    @property
    def report_path(self) -> Path:
        return self.root / "data" / "report.html"

    @property
    def suspect_labels_path(self) -> Path:
        return self.root / "data" / "suspects.parquet"
