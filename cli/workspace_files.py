"""`ageline init` and `upgrade`: create a workspace, or update its stages and settings."""

import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from ..datasets.file_io import write_bytes
from ..schemas.errors import AgelineError
from ..schemas.methods.registry import METHOD_NAMES, get_method
from ..schemas.params import Params, load_params, parse_workspace_params
from ..schemas.workspace import Workspace
from .console import print_lines
from .params_file import add_missing_settings, format_params_yaml, remove_unused_sections
from .pipeline_files import PLOT_TEMPLATE, create_pipeline, create_study_pipeline
from .pipeline_updates import add_missing_entries, list_staged_methods, remove_method_entries
from .yaml_editor import YamlEditor

PIPELINE_FILES = {"dvc.yaml": create_pipeline, "studies/dvc.yaml": create_study_pipeline}
DVC_COMMAND = (sys.executable, "-P", "-m", "dvc")
GITIGNORE_ENTRIES = "/.cache/\n/data/\n/dvc_plots/\n/models/\n"

NamesByFile = dict[str, list[str]]


def run_init(directory: Path, sample: bool, methods: str) -> None:
    """Create a workspace for `methods` in `directory`, with synthetic sources if `sample` is set."""
    params = parse_workspace_params(Workspace(directory), {"methods": methods})
    workspace_files = ("params.yaml", *PIPELINE_FILES, *create_plot_files(params.methods))
    existing_files = [name for name in workspace_files if (directory / name).exists()]
    if existing_files:
        raise AgelineError(f"{directory} already contains {existing_files[0]}, so nothing is changed.")
    if not shutil.which("git"):
        raise AgelineError("A workspace requires Git, but `git` is not on PATH.")
    directory.mkdir(parents=True, exist_ok=True)
    _run_setup_command(directory, "git", "init", "--quiet")
    if not (directory / ".dvc").is_dir():
        _run_setup_command(directory, *DVC_COMMAND, "init", "--quiet")
    for setting in ("core.analytics", "core.check_update"):
        _run_setup_command(directory, *DVC_COMMAND, "config", setting, "false")
    with (directory / ".gitignore").open("a", encoding="utf-8") as gitignore_file:
        gitignore_file.write(("\n" if gitignore_file.tell() else "") + GITIGNORE_ENTRIES)
    if sample:
        from ..datasets.demo.generate import write_sample_sources

        params = write_sample_sources(directory).copy_with(methods=params.methods)
    (directory / "params.yaml").write_text(format_params_yaml(params), encoding="utf-8")
    upgrade_workspace(Workspace(directory))
    next_commands = "dvc repro" if sample else "ageline add NAME PATH, then dvc repro"
    print(f"Created the workspace {directory}, with the methods: {', '.join(params.methods) or 'none'}.")
    print(f"Next, in that directory: {next_commands}")


def run_upgrade(dry_run: bool) -> None:
    additions, removals = upgrade_workspace(Workspace.find(), dry_run)
    for file_name, names in additions.items():
        print_lines(f"{'Would add' if dry_run else 'Added'} to {file_name}:", *(f"  {name}" for name in names))
    for file_name, names in removals.items():
        print_lines(f"{'Would remove' if dry_run else 'Removed'} from {file_name}:", *(f"  {name}" for name in names))
    if not (additions or removals):
        print_lines("The workspace is up to date.")
    elif not dry_run:
        print_lines("Review the changes with `git diff`. Next: dvc repro")


def upgrade_workspace(workspace: Workspace, dry_run: bool = False) -> tuple[NamesByFile, NamesByFile]:
    """Make the settings, pipelines and plot files match `methods`. Return the added and the removed entries.

    Nothing is written if `dry_run` is set, or if any file cannot be edited.
    """
    params = _load_params_with_plugins(workspace)
    params_name = workspace.params_path.name
    editors = {name: YamlEditor(workspace.root / name) for name in (params_name, *PIPELINE_FILES)}
    known_methods = [*METHOD_NAMES, *list_staged_methods(editors["dvc.yaml"])]
    additions = {params_name: add_missing_settings(editors[params_name], params)}
    removals = {params_name: remove_unused_sections(editors[params_name], params)}
    for name, create_document in PIPELINE_FILES.items():
        additions[name] = add_missing_entries(editors[name], create_document(params.methods))
        removals[name] = remove_method_entries(editors[name], set(known_methods) - set(params.methods))
    plot_files = create_plot_files(params.methods)
    new_files = {name: data for name, data in plot_files.items() if not (workspace.root / name).exists()}
    additions["the workspace"] = list(new_files)
    if not dry_run:
        for editor in editors.values():
            editor.save()
        for name, data in new_files.items():
            write_bytes(workspace.root / name, data)
    return _drop_empty_lists(additions), _drop_empty_lists(removals)


def create_plot_files(method_names: Iterable[str]) -> dict[str, bytes]:
    """Return the plot template, and an empty plot for each study, since `dvc plots` warns about missing files."""
    template = Path(__file__).with_name("line_plot.json").read_bytes()
    studies = filter(None, (get_method(name).study for name in method_names))
    return {PLOT_TEMPLATE: template} | {plot.path: b"[]\n" for study in studies for plot in study.plots}


def _load_params_with_plugins(workspace: Workspace) -> Params:
    params = load_params(workspace.params_path)
    if not params.plugin_methods:
        return params
    from ..training.age_method import resolve_plugin_settings

    return resolve_plugin_settings(workspace, params, params.plugin_methods)


def _drop_empty_lists(names_by_file: NamesByFile) -> NamesByFile:
    return {file_name: names for file_name, names in names_by_file.items() if names}


def _run_setup_command(directory: Path, *command: str) -> None:
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    if result.returncode:
        raise AgelineError(f"`{' '.join(command)}` failed: {result.stderr.strip()}")
