"""The list of methods. A built-in one is declared in `schemas/methods/<name>.py`, and implemented in `training/<name>`.

Every other name is a user's age model, and they all share the declaration in `user.py`.
"""

import importlib
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from .base import MethodSpec

METHOD_NAMES = ("dldl", "dcp", "can", "dsn", "aging")
USER_METHOD_PACKAGE = "user"

Step = Literal["train", "evaluate", "study"]
STEPS: tuple[Step, ...] = ("train", "evaluate", "study")


def get_method(name: str) -> MethodSpec:
    """Return a method's declaration. It is imported on demand, so that `ageline --help` does not load pydantic."""
    module = importlib.import_module(f".{get_package_name(name)}", __package__)
    return module.METHOD if name in METHOD_NAMES else module.declare_user_method(name)


def get_package_name(name: str) -> str:
    """Return the name of the module that declares a method, which is also that of its package in `training`."""
    return name if name in METHOD_NAMES else USER_METHOD_PACKAGE


def list_methods() -> list[MethodSpec]:
    return [get_method(name) for name in METHOD_NAMES]
