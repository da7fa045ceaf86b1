"""Tests that run the code blocks of `docs/new-kinds.md`."""

import re

import pytest

from ageline.schemas.params import load_params
from support.commands import run_command
from support.files import write_files
from support.paths import REPOSITORY_ROOT

CODE_BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (REPOSITORY_ROOT / "docs/new-kinds.md").read_text(), re.DOTALL)
KIND_CODE = next(text for language, text in CODE_BLOCKS if language == "python")
ENTRY_POINT_TOML = next(text for language, text in CODE_BLOCKS if language == "toml")
SETUP_SCRIPT, USAGE_SCRIPT = (text for language, text in CODE_BLOCKS if language == "sh")


@pytest.fixture
def workspace_root(workspace):
    run_command(workspace.root, "bash", "-ec", SETUP_SCRIPT)
    return write_files(workspace.root, {"kinds/studio.py": KIND_CODE})


def test_documented_kind_works_and_edit_changes_lock(workspace_root):
    output = run_command(workspace_root, "bash", "-ec", USAGE_SCRIPT)
    assert "satisfies the contract" in output
    assert "a.jpg: age 34, s01" in output
    assert load_params(workspace_root / "params.yaml").sources["portraits"].kind == "studio"
    lock_texts = set()
    for code in (KIND_CODE, f"{KIND_CODE}\nEDITED = True\n"):
        run_command(write_files(workspace_root, {"kinds/studio.py": code}), "ageline", "scan")
        lock_texts.add((workspace_root / "sources.lock.json").read_text())
    assert len(lock_texts) == 2


def test_kind_loads_from_entry_point(workspace_root):
    group_line, entry_point_line = ENTRY_POINT_TOML.splitlines()
    module_name = re.search(r'"(\w+):', entry_point_line)[1]
    package_files = {
        f"{module_name}.py": KIND_CODE,
        "kit-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: kit\nVersion: 1\n",
        "kit-1.dist-info/entry_points.txt": f"""[{group_line.split('"')[1]}]\n{entry_point_line.replace('"', "")}\n""",
    }
    (workspace_root / "kinds/studio.py").unlink()
    site_directory = write_files(workspace_root / "site", package_files)
    assert "Kind: studio" in run_command(workspace_root, "bash", "-ec", USAGE_SCRIPT, PYTHONPATH=str(site_directory))


@pytest.mark.parametrize(
    ("original_code", "faulty_code", "message"),
    [
        ("except ElementTree.ParseError", "except KeyError", "is truncated, the kind must raise Rejected"),
        ('sitter.get("id")', "notes.path", "In a zip, the kind returns different inputs"),
        ('sitter.get("id")', "7", "failed"),
        ("class Studio(Kind):", "class Studio(Kind)", "SyntaxError"),
    ],
)
def test_check_kind_reports_contract_violation(workspace_root, original_code, faulty_code, message):
    assert original_code in KIND_CODE
    write_files(workspace_root, {"kinds/studio.py": KIND_CODE.replace(original_code, faulty_code)})
    assert message in run_command(workspace_root, "ageline", "check-kind", "studio", "example", expect_failure=True)
