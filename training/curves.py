"""Logs training curves through DVCLive, for `dvc plots`."""

import shutil
from pathlib import Path

from dvclive import Live

from .loop import TrainingResult


class _OfflineLive(Live):
    """A `Live` that neither inspects the repository, which fails before the first commit, nor posts to DVC Studio."""

    def _init_dvc(self) -> None:
        pass

    def _init_studio(self) -> None:
        pass


class CurveLogger:
    """Writes a method's training curves to `output_directory`, replacing its previous content."""

    def __init__(self, output_directory: Path) -> None:
        shutil.rmtree(output_directory, ignore_errors=True)
        self._live = _OfflineLive(str(output_directory), save_dvc_exp=False, dvcyaml=None)

    def write_summary(self) -> None:
        self._live.make_summary()

    def log_result[R: TrainingResult](self, name: str, result: R, score_name: str | None = None) -> R:
        """Log each epoch's loss and validation error under `name`, and return `result`.

        The validation errors are MAEs or, if `score_name` is given, the negated values of that score.
        """
        for epoch, (loss, error) in enumerate(zip(result.losses, result.validation_errors[1:], strict=True), 1):
            self._live.step = epoch
            self._live.log_metric(f"{name}/loss", round(loss, 4))
            self._live.log_metric(f"{name}/val_{score_name or 'mae'}", round(-error if score_name else error, 3))
        self.write_summary()
        return result
