"""`ageline report`: writes the HTML report and the model cards."""

from pathlib import Path

from ..datasets.file_io import write_bytes
from ..reports.dataset_info import get_source_attributions, read_report_manifest
from ..reports.html.page import render_report_page
from ..reports.method_results import load_method_report
from ..reports.model_card import render_model_card
from ..schemas.errors import AgelineError
from ..schemas.params import open_workspace
from .console import print_lines


def run_report(output_path: Path | None, include_faces: bool, overwrite: bool) -> None:
    """Write the report. The model cards are written only if it goes to `workspace.report_path`, as in the stage."""
    workspace, params = open_workspace()
    if output_path and (output_path.suffix.lower() not in (".html", ".htm") or output_path.is_dir()):
        raise AgelineError(f"--output must be a file whose name ends in .html, but is {output_path}.")
    if output_path and output_path.exists() and not overwrite:
        raise AgelineError(f"{output_path} already exists. Choose another --output, or add --overwrite.")
    manifest = read_report_manifest(workspace.dataset_directory)
    methods = [load_method_report(workspace, name, manifest) for name in (*params.methods, *params.predictions)]
    attributions = get_source_attributions(workspace, params, list(manifest["source"].unique()))
    default_path = workspace.report_path if include_faces else workspace.report_path.with_stem("report-no-faces")
    report_path = output_path or default_path
    page = render_report_page(workspace, params, manifest, methods, attributions, include_faces)
    write_bytes(report_path, page.encode())
    if report_path == workspace.report_path:
        for method in methods:
            if method.model_metadata:
                card = render_model_card(method, attributions)
                write_bytes(workspace.get_model_card_path(method.name), card.encode())
    print_lines(f"Wrote {report_path.absolute()}")
