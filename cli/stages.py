"""`ageline scan`, `train`, `evaluate` and `study`. Imports are local so that `scan` does not load PyTorch."""

from pathlib import Path

from ..schemas.config import format_unknown_value_error
from ..schemas.errors import AgelineError
from ..schemas.methods.base import MethodSpec, Scores
from ..schemas.methods.registry import METHOD_NAMES, Step, get_method
from ..schemas.params import Params, open_workspace
from ..schemas.plugins import find_method_plugins
from ..schemas.workspace import Workspace
from .console import format_text_table, print_lines


def run_scan() -> None:
    from ..datasets.scan import scan_workspace
    from .pipeline_updates import check_method_stages

    workspace, params = open_workspace()
    check_method_stages(workspace, params)
    scan_workspace(workspace, params)


def run_train(method: str) -> None:
    _run_step(*open_workspace(), method.lower(), "train")


def run_evaluate(method: str | None, predictions_path: Path | None, name: str | None) -> None:
    workspace, params = open_workspace()
    if name and not predictions_path:
        raise AgelineError("--name is for --predictions, and cannot be combined with a method.")
    if method and method.lower() not in params.predictions:
        return _run_step(workspace, params, method.lower(), "evaluate")
    from .predictions import score_prediction_file

    score_prediction_file(workspace, params, method or name, predictions_path)


def run_study(method: str, seed_count: int | None, cross_dataset: bool) -> None:
    workspace, params = open_workspace()
    name = method.lower()
    if not (seed_count or cross_dataset):
        return _run_step(workspace, params, name, "study")
    params = _resolve_method_settings(workspace, params, name)
    from ..training.retraining import study_cross_dataset, study_seeds

    if seed_count:
        study_seeds(workspace, params, get_method(name), seed_count)
    else:
        _print_cross_dataset_table(get_method(name), study_cross_dataset(workspace, params, get_method(name)))


def _run_step(workspace: Workspace, params: Params, name: str, step: Step) -> None:
    params = _resolve_method_settings(workspace, params, name)
    if not getattr(get_method(name), step):
        raise AgelineError(f"The method {name} has no study of its own. Pass --cross-dataset or --seeds.")
    from ..training.stages import run_stage

    run_stage(workspace, params, name, step)


def _resolve_method_settings(workspace: Workspace, params: Params, name: str) -> Params:
    """Return `params` with a plug-in method's section validated. Raise AgelineError if `name` is not a method."""
    if name in METHOD_NAMES:
        return params
    if name not in params.methods:
        if name in find_method_plugins(workspace):
            raise AgelineError(f"Add {name} to `methods` in params.yaml, and run `ageline upgrade`.")
        known_names = list(dict.fromkeys([*METHOD_NAMES, *params.methods, *params.predictions]))
        raise AgelineError(f"There is an {format_unknown_value_error('method', name, known_names)}")
    from ..training.age_method import resolve_plugin_settings

    return resolve_plugin_settings(workspace, params, [name])


def _print_cross_dataset_table(method: MethodSpec, results: dict[str, Scores]) -> None:
    metric_name = method.metrics[0].name
    set_names = list(dict.fromkeys(name for scores in results.values() for name in scores))
    rows = [(f"{metric_name} on", *set_names)]
    for row_name, scores in results.items():
        rows.append((row_name, *(_format_cell(scores.get(name, {}), metric_name) for name in set_names)))
    print_lines(format_text_table(rows))


def _format_cell(scores: Scores, metric_name: str) -> str:
    return f"{scores[metric_name]:.2f} (n={scores['n']:,})" if metric_name in scores else ""
