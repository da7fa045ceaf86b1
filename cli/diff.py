"""`ageline diff`: prints the comparison of two revisions as plain text or Markdown."""

from ..reports import markdown
from ..reports.diff.review import DiffReport, compare_revisions
from ..reports.diff.revision import open_revision, resolve_revision_range
from ..schemas.errors import AgelineError
from ..schemas.workspace import Workspace
from .console import escape_unprintable, format_text_table, print_lines


def run_diff(old: str, new: str | None, as_markdown: bool, check: bool, accepted: list[str]) -> int:
    """Compare the revisions `old` and `new` (None: the working tree). Return 1 if `check` is set and fails."""
    workspace = Workspace.find()
    if new is None and ".." in old:
        old, new = resolve_revision_range(workspace, old)
    with open_revision(workspace, old) as old_revision, open_revision(workspace, new) as new_revision:
        if not new_revision.workspace.params_path.is_file():
            raise AgelineError(f"This directory has no params.yaml in {new_revision.name}, so it cannot be compared.")
        report = compare_revisions(old_revision, new_revision, accepted)
    if as_markdown:
        _print_diff_markdown(report)
    else:
        _print_diff_text(report)
    return int(check and not report.passes_check)


def _print_diff_text(report: DiffReport) -> None:
    print_lines(*report.findings)
    for section in report.sections:
        rows = [tuple(map(escape_unprintable, row)) for row in section.table]
        lines = (*format_text_table(rows).splitlines(), section.note)
        print_lines("", section.title, *(f"  {line}" for line in lines if line))


def _print_diff_markdown(report: DiffReport) -> None:
    blocks = [f"**{markdown.escape_markdown(finding.replace('`', ''))}**" for finding in report.findings]
    for section in report.sections:
        blocks += [
            f"### {section.title}",
            markdown.format_markdown_table(section.table) if section.table else "",
            markdown.escape_markdown(section.note),
        ]
    print_lines(markdown.disable_autolinks("\n\n".join(filter(None, blocks))))
