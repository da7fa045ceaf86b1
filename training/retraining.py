"""The studies that retrain and score any method with other settings: other seeds, or without one source."""

import logging
import tempfile
from pathlib import Path
from typing import Any

from ..datasets.file_io import read_json, write_json
from ..schemas.build_settings import TOTALS_KEY
from ..schemas.dataset_files import load_index
from ..schemas.errors import AgelineError
from ..schemas.methods.base import MethodSpec, Scores, get_nested_value
from ..schemas.params import Params
from ..schemas.workspace import Workspace
from .metrics import compute_seed_deviations
from .stages import run_stage

log = logging.getLogger(__name__)


def study_seeds(workspace: Workspace, params: Params, method: MethodSpec, seed_count: int) -> None:
    """Write each headline score for `seed_count` seeds, and its standard deviation.

    The workspace's existing scores serve as those of the first seed.
    """
    runs = [method.split_test_sets(_read_current_scores(workspace, method))]
    first_seed = getattr(params, method.name).seed
    if runs[0]:  # An untrained method has no test sets.
        for seed in range(first_seed + 1, first_seed + seed_count):
            runs.append(method.split_test_sets(_retrain_and_score(workspace, params, method, seed=seed)))
    results = {}
    for set_name in runs[0]:
        scores_by_seed = [
            {metric.name: get_nested_value(run.get(set_name, {}), metric.name) for metric in method.metrics}
            for run in runs
        ]
        deviations = compute_seed_deviations(
            {name: value for name, value in scores.items() if value is not None} for scores in scores_by_seed
        )
        results[set_name] = deviations | {"seeds": scores_by_seed}
    write_json(workspace.get_study_path(f"{method.name}-seeds"), results)


def study_cross_dataset(workspace: Workspace, params: Params, method: MethodSpec) -> dict[str, Scores]:
    """Write and return the headline scores with all training sources, and with each photo source left out."""
    if not method.has_cross_dataset_study:
        raise AgelineError(f"--cross-dataset is for dldl and your own age models, and not for {method.name}.")
    results = {TOTALS_KEY: method.select_headlines(_read_current_scores(workspace, method))}
    shards = load_index(workspace.dataset_directory, "faces").shards
    allowed_sources = getattr(params, method.name).sources or params.sources
    sources = sorted({shard.source for shard in shards if shard.split != "test"}.intersection(allowed_sources))
    if len(sources) < 2:
        log.info("The cross-data-set study needs two photo sources to train on, but there are %d.", len(sources))
    for left_out_source in sources if len(sources) > 1 else ():
        log.info("Training %s without %s.", method.name, left_out_source)
        other_sources = tuple(source for source in sources if source != left_out_source)
        scores = _retrain_and_score(workspace, params, method, sources=other_sources)
        results[f"without_{left_out_source}"] = method.select_headlines(scores)
    write_json(workspace.get_study_path(f"{method.name}-cross-dataset"), results)
    return results


def _read_current_scores(workspace: Workspace, method: MethodSpec) -> Scores:
    if not workspace.get_scores_path(method.name).is_file():
        raise AgelineError(f"{method.name} has not been evaluated. Run `dvc repro` first.")
    return read_json(workspace.get_scores_path(method.name))


def _retrain_and_score(workspace: Workspace, params: Params, method: MethodSpec, **changed_settings: Any) -> Scores:
    """Return the scores of `method` with `changed_settings`, from a temporary workspace that links to its inputs."""
    params = params.copy_with(**{method.name: getattr(params, method.name).copy_with(**changed_settings)})
    workspace.cache_directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        temporary_workspace = Workspace(Path(directory))
        targets_by_link = {
            temporary_workspace.cache_directory: workspace.cache_directory,
            temporary_workspace.dataset_directory: workspace.dataset_directory,
            temporary_workspace.methods_directory: workspace.methods_directory,
        }
        for name in method.evaluate.other_models:
            targets_by_link[temporary_workspace.get_model_directory(name)] = workspace.get_model_directory(name)
        for link, target in targets_by_link.items():
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(target.absolute())
        run_stage(temporary_workspace, params, method.name, "train")
        run_stage(temporary_workspace, params, method.name, "evaluate")
        return read_json(temporary_workspace.get_scores_path(method.name))
