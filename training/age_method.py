"""The public interface for plug-in methods, and the loader of their classes and settings."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from ..datasets.plugins import load_plugin_class, wrap_plugin_errors
from ..datasets.shards.reader import ShardReader
from ..schemas.config import validate_settings
from ..schemas.errors import AgelineError
from ..schemas.methods.user import Settings
from ..schemas.params import Params
from ..schemas.plugins import find_method_plugins
from ..schemas.workspace import Workspace

__all__ = ["AgeMethod", "Settings"]


class AgeMethod(ABC):
    """The base class of a method of your own that estimates ages from aligned crops."""

    settings_class: ClassVar[type[Settings]] = Settings
    """A subclass of `Settings`. Its fields become the method's section of `params.yaml`."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        """The instance of `settings_class` with the values in `params.yaml`."""

    @abstractmethod
    def fit(self, train: ShardReader, val: ShardReader) -> dict[str, np.ndarray]:
        """Train a new model on `train`, select among models on `val`, and return the weights by name."""

    @abstractmethod
    def predict(self, weights: dict[str, np.ndarray], images: np.ndarray) -> np.ndarray:
        """Return an age in years for each of `images`, which are RGB crops of type uint8 and shape (n, px, px, 3)."""


def load_method_class(workspace: Workspace, name: str) -> type[AgeMethod]:
    with wrap_plugin_errors(f"method {name}"):
        method_class = load_plugin_class(find_method_plugins(workspace)[name], AgeMethod)
        if not issubclass(method_class.settings_class, Settings):
            raise AgelineError(f"The method {name} must derive its settings_class from {__name__}.Settings.")
        return method_class


def resolve_plugin_settings(workspace: Workspace, params: Params, names: Iterable[str]) -> Params:
    """Return `params` with the section of each plug-in method in `names` validated by the class that it declares."""
    settings_by_name = {}
    for name in names:
        settings_class = load_method_class(workspace, name).settings_class
        settings = validate_settings(settings_class, (params.model_extra or {}).get(name), f"params.yaml, under {name}")
        params.check_training_sources(name, settings.sources)  # The class may have a default for `sources`.
        settings_by_name[name] = settings
    return params.copy_with(**settings_by_name)
