"""Runs one step of a method, and does what all methods share: checkpoints, curves, and writing the result."""

import importlib
import logging
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ..datasets.cache import CacheName
from ..datasets.file_io import read_json, write_json
from ..datasets.fingerprint import hash_stage_code
from ..datasets.hardware import Device
from ..datasets.hashing import hash_json
from ..datasets.shards.reader import BaseShardReader
from ..schemas.methods.registry import Step, get_method, get_package_name
from ..schemas.methods.shared_settings import MethodSettings
from ..schemas.params import Params
from ..schemas.workspace import Workspace
from .loop import CheckpointStore
from .model_io import (
    MODEL_METADATA_FILE,
    ModelMetadata,
    UntrainedModelError,
    WeightArrays,
    load_model,
    save_model,
    save_untrained_marker,
)
from .results import write_scores
from .sources import open_evaluation_shards

if TYPE_CHECKING:
    from .curves import CurveLogger

log = logging.getLogger(__name__)


class FeatureSource(Protocol):
    """The network whose features a stage learns from."""

    id: str
    device: Device


class TrainedModel(NamedTuple):
    metadata: ModelMetadata
    networks: dict[str, WeightArrays]


@dataclass(frozen=True)
class StageContext[S: MethodSettings]:
    """The argument of each method's `train`, `evaluate` and `study`."""

    workspace: Workspace
    params: Params
    method: str
    step: Step

    @property
    def settings(self) -> S:
        """The method's own section of `params.yaml`."""
        return getattr(self.params, self.method)

    @property
    def checkpoint_directory(self) -> Path:
        """Concurrent DVC experiments share the cache, so each has checkpoints in its own root."""
        cache_directory = self.workspace.root / self.workspace.cache_directory.name
        return cache_directory / CacheName.CHECKPOINTS / f"{self.method}.{self.step}"

    @cached_property
    def training_sources(self) -> Collection[str] | None:
        """The method's setting `sources`. For evaluation, it is the value that the saved model was trained with."""
        saved_settings = read_json(self.workspace.get_model_directory(self.method) / MODEL_METADATA_FILE).get(
            "settings"
        )
        return saved_settings.get("sources") if saved_settings and self.step == "evaluate" else self.settings.sources

    @cached_property
    def curves(self) -> CurveLogger:
        from .curves import CurveLogger

        return CurveLogger(self.workspace.get_curves_directory(self.method))

    def open_shards[R: BaseShardReader](self, reader_class: type[R]) -> R:
        """Open the samples that this step may use. `train` gets no test shard, and no source outside `sources`."""
        directory = self.workspace.dataset_directory
        if self.step == "train":
            return reader_class(directory, ("train", "val"), self.training_sources)
        return open_evaluation_shards(reader_class, directory, self.training_sources, self.params.scoring.min_groups)

    def open_checkpoints(self, dataset: BaseShardReader, features: FeatureSource) -> CheckpointStore:
        """Return the checkpoints for this stage's code and inputs. They are deleted once the stage succeeds."""
        code_hash = hash_stage_code(f"{self.step}-{self.method}")
        cache_key = hash_json(
            dataset.index.model_dump(), self.training_sources, code_hash, features.id, features.device
        )[:16]
        return CheckpointStore(self.checkpoint_directory / cache_key)

    def load_model[D: ModelMetadata](
        self, metadata_class: type[D], dataset: BaseShardReader
    ) -> tuple[D, dict[str, WeightArrays]] | None:
        """Return the saved model, checked against the crops of `dataset`, or None if training lacked its data."""
        try:
            metadata, networks = load_model(self.workspace.get_model_directory(self.method), metadata_class)
        except UntrainedModelError as error:
            log.info("%s", error)
            return None
        metadata.check_crop(dataset.index.crop)
        return metadata, networks


def run_stage(workspace: Workspace, params: Params, method: str, step: Step) -> None:
    """Call the function `step` of the module `training.<method>.<step>`, and write what it returns.

    `train` returns a `TrainedModel`, or raises `UntrainedModelError` if it lacks data. `evaluate` and `study` return
    scores.
    """
    context = StageContext(workspace, params, method, step)
    run_step = getattr(importlib.import_module(f".{get_package_name(method)}.{step}", __package__), step)
    if step == "train":
        if get_method(method).has_curves:
            context.curves.write_summary()  # DVC requires this output even of a method that is not trained.
        try:
            save_model(workspace.get_model_directory(method), *run_step(context))
        except UntrainedModelError as error:
            log.info("%s is not trained. %s", method, error)
            save_untrained_marker(workspace.get_model_directory(method), str(error))
    elif step == "evaluate":
        write_scores(workspace, method, run_step(context))
    else:
        write_json(workspace.get_study_path(method), run_step(context))
    shutil.rmtree(context.checkpoint_directory, ignore_errors=True)
