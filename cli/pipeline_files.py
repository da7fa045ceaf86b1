"""Generates `dvc.yaml` and `studies/dvc.yaml` for a selection of methods."""

from collections.abc import Iterable
from typing import Any

from ruamel.yaml import CommentedMap, CommentedSeq

from ..schemas.methods.base import MethodSpec, PlotSpec, StageSpec
from ..schemas.methods.registry import METHOD_NAMES, USER_METHOD_PACKAGE, Step, get_method, get_package_name

PLOT_TEMPLATE = "studies/lines.json"
LOCK_FILE = "sources.lock.json"
PREDICTIONS_STAGE = "predictions"
BUILD_PARAMS = ("sources", "download", "faces", "crop", "clips", "clean", "split", "shards")

Stage = dict[str, Any]


def create_pipeline(method_names: Iterable[str]) -> dict[str, Any]:
    """Return the contents of `dvc.yaml`."""
    methods = list(map(get_method, method_names))
    stages: dict[str, Stage] = {
        "scan": {
            "desc": "Hash the sources and the code, which DVC cannot follow through links, URLs or a package",
            "cmd": "ageline scan",
            "always_changed": True,
            "outs": [_create_entry(LOCK_FILE, cache=False, persist=True)],
        },
        "build": {
            "desc": "Collect, align, clean, validate and shard the sources",
            "cmd": "ageline build",
            "params": [*BUILD_PARAMS, _create_lock_entry("sources", "order", "retries", "face_models", "code.build")],
            "outs": [
                _create_entry("data/dataset", persist=True),
                _create_entry("metrics/detail/dataset", cache=False, persist=True),
            ],
            "metrics": [_create_entry("metrics/dataset.json", cache=False, persist=True)],
        },
    }
    for method in methods:
        name = method.name
        curves = [_create_entry(f"metrics/detail/{name}-curves", cache=False)] if method.has_curves else []
        stages[f"train-{name}"] = _create_stage(method, "train") | {
            "outs": [f"models/{name}", *method.train.outputs, *curves]
        }
        outputs = [*method.evaluate.outputs, f"data/predictions/{name}.parquet"]
        stages[f"evaluate-{name}"] = _create_stage(method, "evaluate") | _create_score_outputs(name, outputs)
    stages[PREDICTIONS_STAGE] = {
        "foreach": "${predictions}",
        "do": {
            "desc": "Score a table of ages from your own model",
            "cmd": "ageline evaluate ${key}",
            "deps": ["${item}", *_list_dataset_inputs(get_method(USER_METHOD_PACKAGE).evaluate)],
            "params": ["scoring", _create_lock_entry("code.predictions")],
            **_create_score_outputs("${key}", []),
        },
    }
    stages["report"] = {
        "desc": "Write the HTML report and each model's card",
        "cmd": "ageline report",
        "deps": [
            "data/dataset",
            *(path for method in methods for path in method.evaluate.outputs),
            "metrics/detail",
            *(f"models/{method.name}" for method in methods),
        ],
        "params": ["methods", "predictions", _create_lock_entry("code.report")],
        "outs": ["data/report.html", *(f"models/{method.name}.md" for method in methods)],
    }
    plots = [_create_plot_entry(plot) for method in methods for plot in method.evaluate.plots]
    plots += [
        _create_entry(f"metrics/detail/{method.name}-curves/plots/metrics", x="step")
        for method in methods
        if method.has_curves
    ]
    return {"stages": stages, "plots": plots}


def create_study_pipeline(method_names: Iterable[str]) -> dict[str, Any]:
    """Return the contents of `studies/dvc.yaml`."""
    methods = list(map(get_method, method_names))
    stages: dict[str, Stage] = {}
    for method in methods:
        if method.study:
            outputs = [*method.study.outputs, _create_entry(f"studies/{method.name}.json", cache=False)]
            stages[method.name] = _create_stage(method, "study") | {"wdir": "..", "outs": outputs}
            if method.study.plots:
                stages[method.name]["plots"] = [_create_plot_entry(plot, cache=False) for plot in method.study.plots]
    stages["seeds"] = _create_retraining_stage(
        [method.name for method in methods if not method.measures_seed_spread],
        "Measure the spread between seeds for `ageline diff`, where evaluation does not",
        "--seeds 3",
    )
    stages["cross-dataset"] = _create_retraining_stage(
        [method.name for method in methods if method.has_cross_dataset_study],
        "Train without each photo source in turn, and score on all",
        "--cross-dataset",
    )
    return {"stages": stages}


def _create_retraining_stage(method_names: list[str], description: str, option: str) -> Stage:
    study_name = option.split()[0].removeprefix("--")
    return {
        "foreach": method_names,
        "do": {
            "desc": description,
            "cmd": f"ageline study ${{item}} {option}",
            "deps": ["metrics/detail/${item}/scores.json"],
            "wdir": "..",
            "outs": [_create_entry(f"studies/${{item}}-{study_name}.json", cache=False)],
        },
    }


def _create_stage(method: MethodSpec, step: Step) -> Stage:
    spec: StageSpec = getattr(method, step)
    own_model = [method.name] if step == "evaluate" or spec.reads_own_model else []
    lock_keys = ["face_models"] if "faces" in spec.params else []
    lock_keys.append(f"code.{step}-{get_package_name(method.name)}")
    if method.name not in METHOD_NAMES:
        lock_keys.append(f"methods.{method.name}")
    return {
        "desc": spec.description,
        "cmd": f"ageline {step} {method.name}",
        "deps": [*_list_dataset_inputs(spec), *(f"models/{name}" for name in (*own_model, *spec.other_models))],
        "params": [*spec.params, _create_lock_entry(*lock_keys)],
    }


def _list_dataset_inputs(spec: StageSpec) -> list[str]:
    indexes = [f"data/dataset/{modality}/index.json" for modality in spec.modalities]
    return [*indexes, "data/dataset/rejects.parquet"] if spec.counts_rejects else indexes


def _create_score_outputs(name: str, other_outputs: list[str]) -> Stage:
    return {
        "outs": [*other_outputs, _create_entry(f"metrics/detail/{name}", cache=False)],
        "metrics": [_create_entry(f"metrics/{name}.json", cache=False)],
    }


def _create_plot_entry(plot: PlotSpec, **options: Any) -> dict[str, Any]:
    return _create_entry(plot.path, **options, template=PLOT_TEMPLATE, x=plot.x, y=plot.y, title=plot.title)


def _create_entry(path: str, **options: Any) -> dict[str, Any]:
    return {path: _set_flow_style(CommentedMap(options))}


def _create_lock_entry(*keys: str) -> dict[str, Any]:
    return {LOCK_FILE: _set_flow_style(CommentedSeq(keys))}


def _set_flow_style[T: (CommentedMap, CommentedSeq)](collection: T) -> T:
    collection.fa.set_flow_style()
    return collection
