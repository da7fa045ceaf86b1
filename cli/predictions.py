"""`ageline evaluate --predictions`, and the stages that `predictions` in `params.yaml` declares."""

import json
from pathlib import Path

from ..schemas.errors import AgelineError
from ..schemas.params import Params, explain_invalid_model_name
from ..schemas.workspace import Workspace
from ..training.user.predictions import evaluate_predictions
from .console import print_lines
from .paths import to_workspace_path


def score_prediction_file(workspace: Workspace, params: Params, name: str | None, path: Path | None) -> None:
    """Score the table at `path` or, if it is None, the one that `params` declares under `name`."""
    if not name:
        raise AgelineError("--predictions needs --name, under which the scores are written to metrics/.")
    name = name.lower()
    problem = explain_invalid_model_name(name, params.methods)
    if problem:
        raise AgelineError(f"--name {name!r} {problem}.")
    if workspace.get_metrics_path(name).exists() and not workspace.get_scores_path(name).exists():
        raise AgelineError(f"metrics/{name}.json exists, and Ageline did not write it. Choose another --name.")
    evaluate_predictions(workspace, path or workspace.root / params.predictions[name], name, params.scoring)
    if path and name not in params.predictions:
        entry = f"{name}: {json.dumps(to_workspace_path(str(path), workspace), ensure_ascii=False)}"
        print_lines(f"Wrote metrics/{name}.json. For a DVC stage, add `{entry}` under `predictions` in params.yaml.")
