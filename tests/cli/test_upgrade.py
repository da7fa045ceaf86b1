import random
import re
import shutil
import tarfile

import pytest
from ruamel.yaml import YAML

from ageline.cli.main import main
from ageline.cli.params_file import format_params_yaml
from ageline.cli.pipeline_files import create_pipeline
from ageline.cli.workspace_files import PIPELINE_FILES, upgrade_workspace
from ageline.schemas.methods.registry import METHOD_NAMES
from ageline.schemas.params import Params, load_params
from ageline.schemas.workspace import Workspace
from support.commands import run_command
from support.files import read_directory_files
from support.paths import REPOSITORY_ROOT
from support.released import ARCHIVE

USER_PIPELINE = """\
# The lab's pipeline
stages:
    build:  # Slow
        cmd: ageline build --workers 4
        frozen: true
        params: [sources, {sources.lock.json: [sources]}]
        outs:
        - data/dataset:
              persist: true  # Keep it

    # Our own stage
    upload:
        cmd: |
            echo one
            echo two

# The end
"""


def load_yaml(path):
    return YAML(typ="safe").load(path)


def sort_lists(value):
    if isinstance(value, dict):
        return {key: sort_lists(item) for key, item in value.items()}
    return sorted(map(sort_lists, value), key=str) if isinstance(value, list) else value


def is_subsequence(text, longer_text):
    remaining_characters = iter(longer_text)
    return all(character in remaining_characters for character in text)


@pytest.fixture(autouse=True)
def working_directory(workspace, monkeypatch):
    monkeypatch.chdir(workspace.root)


def test_repository_pipeline_files_are_generated(workspace):
    """To regenerate them, delete them and run `ageline upgrade`."""
    assert main(["upgrade"]) == 0
    for name in (*PIPELINE_FILES, "studies/lines.json"):
        assert (workspace.root / name).read_text() == (REPOSITORY_ROOT / name).read_text()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_upgrade_keeps_user_stages_values_and_comments(workspace, newline):
    path = workspace.root / "dvc.yaml"
    path.write_text(USER_PIPELINE, newline=newline)
    assert main(["upgrade"]) == 0
    text = path.read_text(newline="")
    assert is_subsequence(USER_PIPELINE.replace("\n", newline), text)
    assert text.count("\n") == text.count(newline)
    stages = load_yaml(path)["stages"]
    assert stages.pop("upload") == {"cmd": "echo one\necho two\n"}
    expected = create_pipeline(METHOD_NAMES)["stages"]
    build_stage = stages.pop("build")
    expected_build_stage = expected.pop("build")
    assert stages == expected
    assert (build_stage["cmd"], build_stage["frozen"]) == ("ageline build --workers 4", True)
    assert sorted(map(str, build_stage["params"])) == sorted(map(str, expected_build_stage["params"]))
    assert upgrade_workspace(workspace) == ({}, {})


@pytest.mark.parametrize("seed", range(5))
def test_upgrade_restores_any_deleted_settings(workspace, seed):
    rng = random.Random(seed)
    full_text = format_params_yaml(Params())
    workspace.params_path.write_text(full_text)
    expected = load_yaml(workspace.params_path)
    lines = full_text.splitlines(keepends=True)
    deleted_lines = rng.sample([line for line in lines if re.match(r" +\w+: -?\d", line)], 8)
    for line in deleted_lines:
        lines.remove(line)
    workspace.params_path.write_text("".join(lines))
    assert len(upgrade_workspace(workspace)[0]["params.yaml"]) == len(deleted_lines)
    assert load_yaml(workspace.params_path) == expected
    assert sorted(workspace.params_path.read_text().splitlines()) == sorted(full_text.splitlines())


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# Only a comment",
        "sources:\n",
        "clean: {min_face_px: 30}  # Ours\n",
        "{can: {deep: {epochs: 2}}, clean: {}}",
    ],
)
def test_upgrade_writes_every_setting_and_changes_no_value(workspace, text):
    workspace.params_path.write_text(text)
    expected = load_params(workspace.params_path)
    assert main(["upgrade"]) == 0
    assert load_params(workspace.params_path) == expected
    assert {**load_yaml(workspace.params_path), "sources": {}} == expected.model_dump(mode="json")
    assert text.partition("#")[2] in workspace.params_path.read_text()


def test_dry_run_and_failed_upgrade_change_no_file(workspace, capsys):
    original_files = read_directory_files(workspace.root)
    assert main(["upgrade", "--dry-run"]) == 0
    assert "stages.train-dldl" in capsys.readouterr().out
    assert read_directory_files(workspace.root) == original_files

    workspace.params_path.write_text("dldl: &shared {epochs: 3}\ndcp: *shared\n")
    original_files = read_directory_files(workspace.root)
    assert main(["upgrade"]) == 1
    assert "YAML alias" in capsys.readouterr().err
    assert read_directory_files(workspace.root) == original_files


def test_released_workspace_is_upgraded_for_dvc(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(root)
    shutil.copy(REPOSITORY_ROOT / "tests/released/dvc-0.4.0.yaml", root / "dvc.yaml")
    expected = load_params(root / "params.yaml")
    additions, removals = upgrade_workspace(Workspace(root))
    method_keys = (f"{name}.sources" for name in METHOD_NAMES)
    assert (additions["params.yaml"], removals) == (["methods", "predictions", "clean.min_luminance", *method_keys], {})
    assert load_params(root / "params.yaml") == expected
    run_command(root, "dvc", "init", "--no-scm", "--force")
    assert "evaluate-aging" in run_command(root, "dvc", "stage", "list", "--all")


@pytest.mark.parametrize("seed", range(4))
def test_changing_methods_gives_files_of_new_workspace(workspace, seed):
    rng = random.Random(seed)
    previous_line = "methods: all"
    workspace.params_path.write_text(f"{previous_line}\n")
    upgrade_workspace(workspace)
    for method_count in (rng.randrange(1, 5), 0, rng.randrange(1, 5)):
        line = f"methods: [{', '.join(rng.sample(METHOD_NAMES, method_count))}]"
        workspace.params_path.write_text(workspace.params_path.read_text().replace(previous_line, line))
        previous_line = line
        assert main(["scan"]) == 1
        assert main(["upgrade"]) == main(["scan"]) == 0
        methods = load_params(workspace.params_path).methods
        assert load_yaml(workspace.params_path).keys() & METHOD_NAMES == set(methods)
        for name, create_document in PIPELINE_FILES.items():
            assert sort_lists(load_yaml(workspace.root / name)) == sort_lists(create_document(methods))


def test_deselected_method_keeps_changed_settings_and_user_stages(workspace):
    workspace.params_path.write_text("can: {seed: 7}\n")
    (workspace.root / "dvc.yaml").write_text(USER_PIPELINE)
    upgrade_workspace(workspace)
    workspace.params_path.write_text(re.sub(r"methods: \[.*\]", "methods: aging", workspace.params_path.read_text()))
    upgrade_workspace(workspace)
    assert load_yaml(workspace.params_path).keys() & METHOD_NAMES == {"can", "dldl", "aging"}
    assert is_subsequence(USER_PIPELINE, (workspace.root / "dvc.yaml").read_text())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sources:  # Ours\n  a:\n    kind: fgnet\n    path: a\n\n# End\n", "sources: {}  # Ours\n\n# End\n"),
        (
            "sources:\r\n  a: {kind: fgnet, path: a}\r\n  # B\r\n  b: {kind: x, path: b}\r\n",
            "sources:\r\n  # B\r\n  b: {kind: x, path: b}\r\n",
        ),
        ("sources: {b: {kind: x, path: b}, a: {kind: x, path: a}}\n", "sources: {b: {kind: x, path: b}}\n"),
        ("sources: {a: {kind: x, path: a}, b: {kind: x, path: b}}\n", "sources: {b: {kind: x, path: b}}\n"),
        ("sources: {a: {kind: x, path: a}}\ndldl: {sources: [a]}\n", None),
        ("sources: {b: {kind: x, path: b}}\n", None),
    ],
)
def test_remove_deletes_only_its_source(workspace, text, expected):
    workspace.params_path.write_bytes(text.encode())
    assert main(["remove", "A"]) == (0 if expected else 1)
    assert workspace.params_path.read_bytes().decode() == (expected or text)
