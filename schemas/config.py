"""The base class of every section of `params.yaml`, and the reading, writing and validation of YAML files."""

import io
import re
import textwrap
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from ruamel.yaml import YAML, YAMLError

from .errors import AgelineError

CASE_INSENSITIVE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)

NonNegativeFloat = Annotated[float, Field(ge=0)]
PositiveInt = Annotated[int, Field(ge=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
PositiveFloat = Annotated[float, Field(gt=0)]


class BaseSettings(BaseModel):
    """An immutable section of `params.yaml` that rejects unknown keys.

    A field's docstring becomes its comment in `params.yaml`, so it must be one self-contained line. A subclass that
    redeclares a field does not inherit its docstring.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key in values:
                if key not in cls.model_fields and key not in cls._list_extra_keys(values):
                    raise ValueError(format_unknown_value_error("key", key, cls.model_fields))
        return values

    @classmethod
    def _list_extra_keys(cls, values: dict[str, Any]) -> Collection[str]:
        """Return the keys that `values` may have besides the fields."""
        return ()

    def copy_with(self, **changes: Any) -> Self:
        """Return a copy with `changes` applied, without validating them."""
        return self.model_copy(update=changes)

    def override_defaults(self, overrides: dict[str, Any]) -> Self:
        """Return a copy with `overrides` applied to each setting that still has its default value."""
        defaults = type(self)()
        return self.copy_with(
            **{name: value for name, value in overrides.items() if getattr(self, name) == getattr(defaults, name)}
        )


def split_names(value: Any) -> list[str]:
    """Return the lowercase names in a list, or in a text that separates them with commas or spaces."""
    items = value if isinstance(value, list | tuple) else [value]
    return [name for item in items for name in re.findall(r"[^\s,;]+", str(item).lower())]


def format_unknown_value_error(noun: str, value: object, valid_values: Collection[str]) -> str:
    """Return a message that `value` is an unknown `noun`, with the closest of `valid_values` or else all of them."""
    matches = get_close_matches(str(value).lower(), valid_values, n=1)
    remedy = f"did you mean {matches[0]!r}?" if matches else f"the {noun}s are {', '.join(valid_values) or 'none'}"
    message = f"unknown {noun} {value!r}; {remedy}"
    return message


def read_yaml(path: Path, yaml: YAML) -> Any:
    """Return the document at `path`, parsed by `yaml`. Raise AgelineError if it is not valid YAML."""
    try:
        return yaml.load(path.read_bytes())
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        location = f", line {mark.line + 1}," if mark else ""
        detail = vars(error)["problem"] if mark else "it is not UTF-8 text"
        raise AgelineError(f"{path.name}{location} is not valid YAML: {detail}") from error


def create_round_trip_yaml() -> YAML:
    """Return a YAML reader and writer that preserves a file's comments and quotes."""
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.add_representer(
        type(None), lambda representer, _: representer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    return yaml


def format_yaml(value: Any) -> str:
    stream = io.StringIO()
    create_round_trip_yaml().dump(value, stream)
    return textwrap.dedent(stream.getvalue())


def validate_settings[T: BaseModel](model_class: type[T], values: Any, file_name: str) -> T:
    """Return `values` as a `model_class`, or raise AgelineError with one line for each error in `file_name`."""
    try:
        return model_class.model_validate({} if values is None else values)
    except ValidationError as error:
        raise AgelineError(
            "\n".join(f"{file_name}: {_format_validation_message(field_error)}" for field_error in error.errors())
        ) from error


def _format_validation_message(field_error: Any) -> str:
    key_path = ".".join(str(part) for part in field_error["loc"] if part != "[key]")
    if "[key]" in field_error["loc"] and field_error["type"].startswith("string_"):
        return f"{key_path}: a name is up to 40 lower-case letters, digits, - and _"
    if field_error["type"] == "model_type":
        return f"{key_path or 'the file'}: should be a block of `name: value` lines"
    detail = "" if isinstance(field_error["input"], dict) else f" (found {field_error['input']!r})"
    return f"{key_path or 'top level'}: {field_error['msg'].removeprefix('Value error, ')}{detail}"
