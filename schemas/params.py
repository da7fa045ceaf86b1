"""The schema of `params.yaml`, and the functions that load it."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, create_model, field_validator, model_validator
from ruamel.yaml import YAML

from .build_settings import (
    SOURCE_NAME_PATTERN,
    TOTALS_KEY,
    CleanSettings,
    ClipSettings,
    CropSettings,
    FaceSettings,
    ShardSettings,
    SplitSettings,
)
from .config import BaseSettings, format_unknown_value_error, read_yaml, split_names, validate_settings
from .errors import AgelineError
from .methods.registry import METHOD_NAMES, USER_METHOD_PACKAGE, get_method, list_methods
from .methods.shared_settings import ScoringSettings, StudySettings
from .plugins import find_method_plugins
from .sources import DownloadSettings, Source
from .workspace import Workspace

RESERVED_MODEL_NAMES = ("dataset", "all", "none", USER_METHOD_PACKAGE)


def parse_method_names(value: Any) -> list[str]:
    """Return the methods that a list or a comma-separated text selects, each after those whose models it needs."""
    names = [] if value is None else split_names(value)
    if names in (["none"], ["all"]):
        return list(METHOD_NAMES) if names == ["all"] else []
    required_names = (required for name in names for required in (*get_method(name).evaluate.other_models, name))
    return list(dict.fromkeys(required_names))


class _SharedParams(BaseSettings):
    sources: dict[Annotated[str, Field(pattern=SOURCE_NAME_PATTERN)], Source] = Field(default_factory=dict)
    """Data sources by name; add one with `ageline add NAME PATH`. Of two copies, the earlier source's is kept."""
    methods: Annotated[tuple[str, ...], BeforeValidator(parse_method_names)] = METHOD_NAMES
    """The methods to train and score, built-in or your own. After a change, run `ageline upgrade`."""
    predictions: dict[str, Annotated[str, Field(min_length=1)]] = Field(default_factory=dict)
    """Tables of ages from your own models, as `name: path`. `dvc repro` scores each into `metrics/<name>.json`."""
    download: DownloadSettings = DownloadSettings()
    """Limits and endpoints for downloading videos and photos."""
    faces: FaceSettings = FaceSettings()
    """Face detection and the face embedding network."""
    crop: CropSettings = CropSettings()
    """Geometry and encoding of the stored face crops."""
    clips: ClipSettings = ClipSettings()
    """Extraction of face clips from videos."""
    clean: CleanSettings = CleanSettings()
    """Quality thresholds and duplicate removal."""
    split: SplitSettings = SplitSettings()
    """Assignment of groups (a person's samples and their near-duplicates) to splits and folds."""
    shards: ShardSettings = ShardSettings()
    """Sizes of the WebDataset shards."""
    scoring: ScoringSettings = ScoringSettings()
    """Evaluation settings that all methods share."""

    @field_validator("sources", mode="before")
    @classmethod
    def _validate_source_names(cls, sources: Any) -> Any:
        if isinstance(sources, dict) and TOTALS_KEY in sources:
            raise ValueError(f"the source name {TOTALS_KEY!r} is reserved for the totals in the metrics")
        return {} if sources is None else sources

    @field_validator("predictions", mode="before")
    @classmethod
    def _replace_null(cls, predictions: Any) -> Any:
        return {} if predictions is None else predictions


_METHOD_FIELDS: dict[str, Any] = {
    method.name: (
        method.settings_class,
        Field(default=method.settings_class(), description=f"{method.card.task}, based on {method.card.citation}."),
    )
    for method in list_methods()
}


class Params(create_model("_MethodParams", __base__=_SharedParams, **_METHOD_FIELDS)):
    """The shared sections, followed by a section for each built-in method.

    A plug-in method's section is an extra field. It is validated only by that method's stages, which import its code.
    """

    model_config = ConfigDict(extra="allow")

    studies: StudySettings = StudySettings()
    """Settings of the optional studies: ablations and the papers' protocols."""

    @property
    def plugin_methods(self) -> list[str]:
        return [name for name in self.methods if name not in METHOD_NAMES]

    def get_training_sources(self, method: str) -> list[str]:
        """Return the names in the setting `sources` of `method`. The list is empty if it trains on all sources."""
        section = getattr(self, method, None)
        return split_names(
            (section.get("sources") if isinstance(section, dict) else getattr(section, "sources", None)) or ()
        )

    def check_training_sources(self, method: str, source_names: Collection[str] | None) -> None:
        for name in source_names or ():
            if name not in self.sources:
                detail = format_unknown_value_error("source", name, self.sources)
                raise AgelineError(f"params.yaml: {method}.sources has an {detail}")
            if self.sources[name].split == "test":
                raise AgelineError(f"params.yaml: {method}.sources names {name}, but sources.{name}.split is test.")

    @classmethod
    def _list_extra_keys(cls, values: dict[str, Any]) -> Collection[str]:
        return parse_method_names(values.get("methods"))

    @model_validator(mode="after")
    def _validate_model_names(self) -> Self:
        for key, names, method_names in (
            ("methods", self.plugin_methods, ()),
            ("predictions", self.predictions, self.methods),
        ):
            for name in names:
                if problem := explain_invalid_model_name(name, method_names):
                    raise AgelineError(f"params.yaml: {key}: {name!r} {problem}.")
        for method in self.methods:
            self.check_training_sources(method, self.get_training_sources(method))
        return self


def explain_invalid_model_name(name: str, method_names: Collection[str]) -> str | None:
    """Return why `name` cannot name a plug-in method or a table of predictions, or None if it can."""
    if name in method_names:
        return "is a method's name"
    if not re.fullmatch(SOURCE_NAME_PATTERN, name):
        return "must be up to 40 lower-case letters, digits, - and _"
    if name in RESERVED_MODEL_NAMES or name in Params.model_fields or hasattr(Params, name) or name.endswith("-curves"):
        return "is reserved; choose another name"
    return None


def open_workspace() -> tuple[Workspace, Params]:
    """Return the workspace that contains the working directory, and its settings."""
    workspace = Workspace.find()
    return workspace, load_params(workspace.params_path)


def load_params(path: Path) -> Params:
    return parse_workspace_params(Workspace(path.parent), read_yaml(path, YAML(typ="safe")))


def parse_workspace_params(workspace: Workspace, values: Any) -> Params:
    """Validate `values` against the plug-in methods of `workspace`. A deselected plug-in's section is ignored."""
    plugins = find_method_plugins(workspace)
    if isinstance(values, dict):
        ignored_keys = plugins.keys() - Params.model_fields.keys() - set(parse_method_names(values.get("methods")))
        values = {key: value for key, value in values.items() if key not in ignored_keys}
    params = parse_params(values)
    for name in params.plugin_methods:
        if name not in plugins:
            detail = format_unknown_value_error("method", name, [*METHOD_NAMES, *plugins])
            raise AgelineError(f"`methods` has an {detail}\nA method of your own is the file methods/{name}.py.")
    return params


def parse_params(values: Any) -> Params:
    """Validate the parsed YAML document `values`, and return it as `Params`."""
    return validate_settings(Params, values, "params.yaml")
