import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ageline.cli.main import main
from ageline.schemas.params import load_params
from support.commands import run_command
from support.files import write_files
from support.paths import REPOSITORY_ROOT

HEAVY_LIBRARIES = ("prefect", "great_expectations", "torch", "openvino", "cv2", "pandas")


@pytest.fixture
def current_workspace(workspace, monkeypatch):
    write_files(workspace.root / "my faces", {"t.csv": "file,age\na.jpg,30\ngone.jpg,4\n", "a.jpg": "a"})
    monkeypatch.chdir(workspace.root)
    return workspace


@pytest.mark.parametrize(
    "sources_yaml",
    [
        "sources: {}\n",
        "sources:\n",
        "sources:  # Ours\n  a: {kind: agfw, path: a.zip}  # First\n",
        "sources:\n  a:\n    kind: agfw\n    path: a.zip  # First\n",
    ],
)
def test_add_prints_source_and_preserves_params_lines(current_workspace, capsys, sources_yaml):
    trailing_yaml = "\n# About the model\ndldl:\n  epochs: 3  # Few\n  layers: [[0.5, 1]]\n"
    current_workspace.params_path.write_text(f"# Top\n{sources_yaml}{trailing_yaml}")
    assert main(["add", "mine", "my faces/t.csv", "--kind", "Table"]) == 0
    assert "1 missing_file, such as gone.jpg" in capsys.readouterr().out
    expected_block = "  mine:\n    kind: table\n    path: my faces/t.csv\n"
    assert (
        current_workspace.params_path.read_text()
        == f"# Top\n{sources_yaml.replace(' {}', '')}{expected_block}{trailing_yaml}"
    )


def test_add_stores_workspace_relative_path(current_workspace, monkeypatch):
    monkeypatch.chdir("my faces")
    assert main(["add", "mine", "t.csv", "--kind", "table"]) == 0
    assert load_params(current_workspace.params_path).sources["mine"].path == "my faces/t.csv"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["add", "mine", "nowhere", "--kind", "table"], "The source path nowhere does not exist"),
        (["add", "mine", "my faces", "--kind", "imdb-wiki"], "did you mean 'imdb_wiki'"),
        (["add", "mine", "my faces", "--column", "aeg=x"], "did you mean 'age'"),
        (["add", "mine", "my faces", "--code", "gendr:0=m"], "did you mean 'gender'"),
        (
            ["add", "mine", "my faces", "--kind", "table", "--pattern", "{age}"],
            "does not support the setting `pattern`",
        ),
        (["why", "a.jpg"], "no data set yet"),
        (["forget", "Nobody"], "nothing is changed"),
        (["add", "mine", "my faces", "--kind", "fgnet"], "No input is usable"),
        (["add", "../x", "my faces", "--kind", "table"], "lower-case letters"),
        (["init", "."], "already contains params.yaml"),
        (["init", "new", "--methods", "dldl,dns"], "unknown method 'dns'; did you mean 'dsn'"),
        (["add", "mine", "my faces", "--split", "tset"], "'official', 'hash', 'train', 'val' or 'test'"),
        (["add", "mine", "my faces", "--extra-column", "Age"], "already has a column 'age'"),
        (["evaluate", "--predictions", "a.csv"], "needs --name"),
        (["evaluate", "dldl", "--name", "mine"], "--name is for --predictions"),
        (["evaluate", "dlld"], "did you mean 'dldl'"),
        (["study", "can", "--cross-dataset"], "not for can"),
        (["train", "dldl"], "no finished data set"),
        (["predict", "a.jpg"], "There is no model"),
    ],
)
def test_invalid_arguments_report_error_without_changes(current_workspace, capsys, arguments, message):
    original_params = current_workspace.params_path.read_text()
    assert main(arguments) == 1
    assert message in capsys.readouterr().err
    assert current_workspace.params_path.read_text() == original_params


@pytest.mark.parametrize("command", ["--help", "scan"])
def test_quick_commands_import_no_heavy_library(workspace, command):
    output = run_command(workspace.root, "ageline", command, PYTHONPROFILEIMPORTTIME="1")
    imported_modules = re.findall(r"\| +(\w+)$", output, re.MULTILINE)
    assert "argparse" in imported_modules
    assert not set(imported_modules) & set(HEAVY_LIBRARIES)


def test_version_is_printed(workspace):
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    assert run_command(workspace.root, "ageline", "--version") == f"ageline {project['version']}\n"


def test_every_import_is_a_dependency_whose_range_contains_locked_version():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
    ranges = project["project"]["dependencies"] + project["project"]["optional-dependencies"]["ray"]
    specifiers = {canonicalize_name(item.name): item.specifier for item in map(Requirement, ranges)}
    distributions_by_module = packages_distributions()
    lock_text = (REPOSITORY_ROOT / "requirements.txt").read_text()
    locked_versions = dict(line.split()[0].split("==") for line in lock_text.splitlines())
    for name, specifier in specifiers.items():
        assert locked_versions[name] in specifier
        assert "==" not in str(specifier)
    for package_directory in project["tool"]["setuptools"]["package-dir"].values():
        for path in (REPOSITORY_ROOT / package_directory).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_text())))
            modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
            modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
            for top_level_module in {module.split(".")[0] for module in modules} - sys.stdlib_module_names:
                distributions = set(map(canonicalize_name, distributions_by_module[top_level_module]))
                assert distributions & specifiers.keys(), f"{path} imports {top_level_module}"


def test_very_long_hub_timeout_does_not_prevent_download(workspace, server):
    server.routes["/model"] = b"weights"
    script = (
        "from ageline.cli.main import main; main(['upgrade', '--dry-run']); import huggingface_hub as hub; "
        f"print(hub.get_session().get('{server.url}/model', timeout=hub.constants.HF_HUB_ETAG_TIMEOUT).text)"
    )
    output = run_command(workspace.root, sys.executable, "-P", "-c", script, HF_HUB_ETAG_TIMEOUT="1500000000")
    assert output.endswith("weights\n")
