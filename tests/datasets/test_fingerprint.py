"""Which edits of the source tree rerun which stages."""

import ast
import sys

import pytest

from ageline.datasets.fingerprint import hash_stage_code, list_stages
from ageline.datasets.syntax_tree import dump_logic
from support.commands import run_command
from support.files import write_files
from support.source_tree import copy_source_tree

STAGES = ("build", "train-dldl", "evaluate-dldl", "train-dsn", "report")


@pytest.fixture
def source_copy(tmp_path):
    return copy_source_tree(tmp_path)


def list_changed_stages(root, stages=STAGES):
    return {stage for stage in stages if hash_stage_code(stage, root) != hash_stage_code(stage)}


@pytest.mark.parametrize(
    ("edited_file", "expected"),
    [
        ("training/dldl/evaluate.py", {"evaluate-dldl"}),
        ("training/loop.py", {"train-dldl", "evaluate-dldl", "train-dsn"}),
        ("schemas/methods/dsn.py", {"train-dsn", "report"}),
        ("schemas/methods/registry.py", set()),
        ("datasets/cleaning/splits.py", {"build"}),
        ("datasets/faces/ranges/9cc6e4a75f0e2bf0.npy", set(STAGES)),
    ],
)
def test_logic_change_reruns_only_importing_stages(source_copy, edited_file, expected):
    with (source_copy / edited_file).open("ab") as file:
        file.write(b"EDITED = True\n")
    assert list_changed_stages(source_copy) == expected


def test_rewording_every_docstring_error_and_log_message_reruns_no_stage(source_copy):
    edit_count = 0
    for path in source_copy.rglob("*.py"):
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
            is_log = isinstance(node, ast.Call) and ast.unparse(node.func) in ("log.info", "print")
            if is_docstring or is_log or isinstance(node, ast.Raise):
                for text in (child for child in ast.walk(node) if isinstance(child, ast.Constant)):
                    if isinstance(text.value, str) and any(map(str.isalpha, text.value)) and " " in text.value:
                        text.value += " (reworded)"
                        edit_count += 1
        path.write_text(ast.unparse(tree), encoding="utf-8")  # This also drops the comments and the formatting.
    assert edit_count > 1000
    assert list_changed_stages(source_copy, list_stages()) == set()


def test_card_text_reruns_only_report(source_copy):
    path = source_copy / "schemas/methods/dldl.py"
    path.write_text(path.read_text().replace("not proof of age", "no proof of age"))
    assert list_changed_stages(source_copy) == {"report"}


@pytest.mark.parametrize(
    ("template", "is_message"),
    [
        ("detail = f'{count} TEXT' if count else 'none'", True),
        ("MISSING_DATA_MESSAGE = 'TEXT'", True),
        ("def format_loss_message(count):\n    return f'{count} TEXT'", True),
        ("rejects.append(Rejected(Reason.BLURRED, 'TEXT'))", True),
        ("rows = records.query('TEXT')", False),
        ("def get_salt():\n    return 'TEXT'", False),
        ("detail = 'a' if cell == 'TEXT' else 'b'", False),
        ("detail = DETAILS['TEXT']", False),
        ("raise Rejected(Reason.TEXT, 'a')", False),
        ("raise Rejected(reason, 'a', retryable=TEXT)", False),
    ],
)
def test_only_messages_are_removed_from_logic(template, is_message):
    before, after = (dump_logic(template.replace("TEXT", text).encode()) for text in ("one", "two"))
    assert (before == after) == is_message


@pytest.mark.parametrize(("library", "changed_count"), [("numpy", 2), ("yt_dlp", 1), ("pytest", 0)])
def test_library_upgrade_reruns_importing_stages(tmp_path, library, changed_count):
    """Package metadata earlier on the import path simulates the upgrade."""
    script = "from ageline.datasets.fingerprint import hash_stage_code as h; print(h('build'), h('train-dldl'))"
    before = run_command(tmp_path, sys.executable, "-c", script).split()
    metadata = f"Metadata-Version: 2.1\nName: {library}\nVersion: 99\n"
    write_files(tmp_path, {f"{library}-99.dist-info/METADATA": metadata})
    after = run_command(tmp_path, sys.executable, "-c", script).split()
    assert len(set(after) - set(before)) == changed_count
