"""Writes the manual's generated parts from the source: the three references, and the table of manifest fields.

Run it with `make docs`. `tests/test_docs.py` fails if a committed page differs from its output.
"""

import argparse
import ast
import importlib
import inspect
import json
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel

from ageline.cli.arguments import create_parser
from ageline.datasets import sources
from ageline.schemas.params import Params
from ageline.schemas.record import MANIFEST_COLUMNS

DOCS_DIRECTORY = Path(__file__).parent
GENERATED_NOTICE = "<!-- Generated from the source by `make docs`. Do not edit. -->"
FIELD_TABLE_HEADER = ("Field", "Type", "Meaning")
TYPE_NAMES = {str: "text", int: "integer", float: "number", list[float]: "numbers"}
READER_MEMBERS = "__init__ __getitem__ index records"
# The supported names by module, each with its supported members. A function has none.
PUBLIC_API = {
    "ageline.training.dldl.predict": {
        "Predictor": "__init__ predict",
        "Estimate": "age age_low age_high box_xyxy times_s reason",
    },
    "ageline.datasets.shards.reader": {
        "ShardReader": f"{READER_MEMBERS} crops",
        "ClipReader": READER_MEMBERS,
        "EpochSampler": "__init__",
    },
    "ageline.datasets.summaries.reader": {"SummaryReader": READER_MEMBERS},
    "ageline.datasets.shards.views": {"Viewer": "whole augmented"},
    "ageline.datasets.sources": dict.fromkeys(sources.__all__, "")
    | {
        "About": "title citation terms home",
        "Entry": "origin file cells",
        "Hint": "landmarks_xy box_xyxy centred",
        "Kind": "about max_loss defaults entries named describe fits get_group_key get_split",
        "Rejected": "__init__",
    },
    "ageline.training.age_method": {"AgeMethod": "settings_class settings fit predict", "Settings": "sources seed"},
    "ageline.datasets.sources.contract": {"breaches": ""},
}


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) for row in (header, *rows)]
    return f"| {lines[0]} |\n{'|---' * len(header)}|\n" + "".join(f"| {line} |\n" for line in lines[1:])


def format_page(title: str, introduction: str, blocks: Iterable[str]) -> str:
    return "\n\n".join(block.strip("\n") for block in (f"# {title}", GENERATED_NOTICE, introduction, *blocks)) + "\n"


def iter_command_blocks() -> Iterator[str]:
    commands = next(action for action in create_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        command.color = False
        usage = " ".join(command.format_usage().split()[1:]).replace(" [-h]", "")
        usage = textwrap.fill(usage, 100, subsequent_indent="    ", break_on_hyphens=False)
        yield f"## {name}\n\n{command.description}.\n\n```\n{usage}\n```"
        arguments = [action for action in command._actions if action.dest != "help"]
        if arguments:
            yield format_table(("Argument", "Meaning"), ((format_argument(item), item.help) for item in arguments))


def format_argument(action: argparse.Action) -> str:
    value = ""
    if action.nargs != 0:
        value = "|".join(action.choices) if action.choices else action.metavar or action.dest.upper()
    return ", ".join(f"`{f'{flag} {value}'.strip()}`" for flag in action.option_strings or [""])


def iter_settings_blocks() -> Iterator[str]:
    params = Params()
    for name, field in Params.model_fields.items():
        yield f"## {name}\n\n{field.description}"
        rows = iter_setting_rows(getattr(params, name), field.annotation, "")
        yield format_table(("Key", "Default", "Meaning"), rows)


def iter_setting_rows(value: Any, annotation: Any, prefix: str) -> Iterator[tuple[str, str, str]]:
    """Yield a row for each setting within `value`. The entries of a mapping of sections are listed once, as NAME."""
    if not isinstance(value, BaseModel):
        annotation = next(filter(is_section_type, get_args(annotation)), None)
        if annotation is None:
            return
        value = annotation.model_construct()
        prefix += "NAME."
    for name, field in type(value).model_fields.items():
        default = getattr(value, name, None)
        if isinstance(default, BaseModel):
            default_text = ""
        elif name not in vars(value):
            default_text = "required"
        else:
            default_text = f"`{json.dumps(value.model_dump(mode='json', include={name})[name])}`"
        yield f"`{prefix}{name}`", default_text, field.description
        yield from iter_setting_rows(default, field.annotation, f"{prefix}{name}.")


def is_section_type(annotation: Any) -> bool:
    return inspect.isclass(annotation) and issubclass(annotation, BaseModel)


def iter_api_blocks() -> Iterator[str]:
    for module_name, names in PUBLIC_API.items():
        yield f"## {module_name}"
        for name, member_names in names.items():
            definition = getattr(importlib.import_module(module_name), name)
            yield f"### {name}"
            if inspect.isclass(definition):
                yield inspect.getdoc(definition)
                if member_names:
                    members = describe_members(definition)
                    yield format_table(("Member", "Meaning"), (members[member] for member in member_names.split()))
            else:
                yield f"`{format_signature(parse_definition(definition))}`\n\n{inspect.getdoc(definition)}"


def parse_definition(definition: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(definition))).body[0]


def format_signature(function: ast.FunctionDef) -> str:
    function.args.args = [argument for argument in function.args.args if argument.arg not in ("self", "cls")]
    return f"{function.name}({ast.unparse(function.args)}) -> {ast.unparse(function.returns)}"


def describe_members(api_class: type) -> dict[str, tuple[str, str]]:
    """Return the signature and docstring of each member of `api_class` by name, inherited ones included."""
    members = {}
    for base in reversed(api_class.__mro__):
        if base.__module__.startswith("ageline"):
            members |= {name: (f"`{text}`", doc) for name, text, doc in iter_members(parse_definition(base).body)}
    return members


def iter_members(statements: list[ast.stmt]) -> Iterator[tuple[str, str, str]]:
    """Yield the name, signature and docstring of each method, annotated field and documented attribute."""
    for statement, following in pairwise([*statements, None]):
        doc = ast.literal_eval(following.value) if is_docstring(following) else ""
        match statement:
            case ast.FunctionDef(name=name):
                is_property = any("property" in ast.unparse(decorator) for decorator in statement.decorator_list)
                text = f"{name}: {ast.unparse(statement.returns)}" if is_property else format_signature(statement)
                yield name, text.removesuffix(" -> None"), ast.get_docstring(statement) or ""
                if name == "__init__":
                    yield from (member for member in iter_members(statement.body) if member[2])
            case ast.AnnAssign(target=ast.Name(id=name) | ast.Attribute(attr=name)):
                yield name, f"{name}: {ast.unparse(statement.annotation)}", doc
            case ast.Assign(targets=[ast.Attribute(attr=name)]):
                yield name, name, doc


def is_docstring(statement: ast.stmt | None) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def format_dataset_page() -> str:
    """Return `dataset.md`, with the current table of fields at its end."""
    rows = []
    for column in MANIFEST_COLUMNS:
        type_name = ", ".join(column.values) or TYPE_NAMES[column.type]
        rows.append(
            (f"`{column.name}`", type_name if column.required else f"{type_name}, or empty", column.description)
        )
    page = (DOCS_DIRECTORY / "dataset.md").read_text(encoding="utf-8")
    return page.split(format_table(FIELD_TABLE_HEADER, ()))[0] + format_table(FIELD_TABLE_HEADER, rows)


def generate_pages() -> dict[str, str]:
    """Return the text of each generated page, by its path within `docs/`."""
    return {
        "dataset.md": format_dataset_page(),
        "reference/commands.md": format_page(
            "Commands",
            "Every command but `init` runs in a workspace, or in a directory below it.",
            iter_command_blocks(),
        ),
        "reference/settings.md": format_page(
            "Settings",
            "These are the sections of `params.yaml`. An omitted setting has its default. NAME is a name of your own.",
            iter_settings_blocks(),
        ),
        "reference/api.md": format_page(
            "Python API",
            "These are the supported names; all others are internal. For examples, see\n"
            "[Data set](../dataset.md#reading), [Age model](../age-model.md), [New kinds](../new-kinds.md) and\n"
            "[Your own models](../own-models.md).",
            iter_api_blocks(),
        ),
    }


if __name__ == "__main__":
    for page_name, page_text in generate_pages().items():
        (DOCS_DIRECTORY / page_name).write_text(page_text, encoding="utf-8")
