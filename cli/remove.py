"""`ageline remove`: deletes a source's block from `params.yaml`."""

from ..datasets.overrides.corrections import read_corrections
from ..schemas.config import format_unknown_value_error
from ..schemas.errors import AgelineError
from ..schemas.params import open_workspace
from .console import print_lines
from .yaml_editor import YamlEditor


def run_remove(name: str) -> None:
    workspace, params = open_workspace()
    name = name.lower()
    if name not in params.sources:
        raise AgelineError(f"params.yaml has an {format_unknown_value_error('source', name, params.sources)}")
    for method in params.methods:
        if name in params.get_training_sources(method):
            raise AgelineError(f"{method}.sources in params.yaml names {name}. Remove it there first.")
    editor = YamlEditor(workspace.params_path)
    editor.remove(("sources", name))
    editor.save()
    print_lines(f"Removed {name} from params.yaml. Its raw files and downloads are unchanged.")
    try:
        read_corrections(workspace, params.sources.keys() - {name})
    except AgelineError as error:
        print_lines(f"Delete its corrections before the next build. {error}")
    print_lines("Next: dvc repro, which deletes its shards.")
