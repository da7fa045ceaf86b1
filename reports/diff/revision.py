"""Opens a Git commit as a temporary workspace that contains the files that `diff` reads."""

import io
import json
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ruamel.yaml import YAML

from ...datasets.hardware import PLATFORM_FILE
from ...schemas.config import read_yaml
from ...schemas.errors import AgelineError
from ...schemas.methods.base import Scores
from ...schemas.methods.registry import METHOD_NAMES, get_method
from ...schemas.params import parse_method_names
from ...schemas.workspace import Workspace

_DIFF_INPUT_PATH_PATTERN = re.compile(
    r"params\.yaml|dvc\.(yaml|lock)|sources\.lock\.json|corrections\.csv|forgotten\.txt|studies/[\w-]+-seeds\.json"
    r"|(sources|kinds|methods)/[^/]+|metrics/(?!detail/\w+-curves/).+|(cli|datasets|flows|reports|schemas|training)/.+\.(py|npy)"
)


class Revision:
    """A commit or the working tree. `name` is used in messages, and `workspace` contains the revision's files."""

    def __init__(self, name: str, workspace: Workspace) -> None:
        self.name = name
        self.workspace = workspace

    @cached_property
    def params(self) -> dict[str, Any]:
        """The content of `params.yaml`. It is not validated, since another release may have other settings."""
        return self.load_yaml("params.yaml")

    @cached_property
    def locked_stages(self) -> dict[str, Any]:
        """The stages in `dvc.lock`, which records the last run of each."""
        return self.load_yaml("dvc.lock").get("stages") or {}

    def load_yaml(self, file_name: str) -> dict[str, Any]:
        """Return the mapping in `file_name`, or an empty dict if the file is missing or has another type of content."""
        path = self.workspace.root / file_name
        document = read_yaml(path, YAML(typ="safe")) if path.is_file() else {}
        return document if isinstance(document, dict) else {}

    def load_scores(self, name: str) -> Scores:
        """Return the scores of `name`, which is a method or "dataset", or an empty dict if it has none."""
        path = self.workspace.get_scores_path(name)
        with self.translate_read_errors(path):
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}

    def list_user_models(self) -> list[str]:
        """Return the names of the plug-in methods and the tables of predictions that have scores."""
        paths = sorted(self.workspace.root.glob(f"metrics/detail/*/{PLATFORM_FILE}"))
        return [path.parent.name for path in paths if path.parent.name not in METHOD_NAMES]

    def load_test_set_scores(self, method: str) -> dict[str, Scores]:
        return get_method(method).split_test_sets(self.load_scores(method))

    @contextmanager
    def translate_read_errors(self, path: Path) -> Iterator[None]:
        """Convert parse and missing-file errors in the block to an `AgelineError` that names `path`."""
        try:
            yield
        except (ValueError, TypeError, FileNotFoundError) as error:
            relative_path = path.relative_to(self.workspace.root).as_posix()
            raise AgelineError(
                f"{relative_path} is missing or damaged in {self.name}, possibly after a merge. "
                "Run `dvc repro` to regenerate it."
            ) from error


@contextmanager
def open_revision(workspace: Workspace, name: str | None) -> Iterator[Revision]:
    """Yield the commit `name`, extracted into a temporary directory, or the working tree if `name` is None."""
    if name is None:
        yield Revision("the workspace", workspace)
        return
    _run_git(workspace, "rev-parse", "--git-dir", error_message=f"{workspace.root} is not in a Git repository.")
    message = (
        f"Git has no commit {name!r}, and DVC has no such experiment. In a shallow clone, run `git fetch --unshallow`; "
        "in a new repository, create a commit."
    )
    reference = f"{_resolve_experiment(workspace, name)}^{{commit}}"
    output = _run_git(workspace, "rev-parse", "--verify", "--end-of-options", reference, error_message=message)
    commit = output.decode().strip()
    with TemporaryDirectory() as directory:
        for relative_path, content in _iter_commit_files(workspace, commit):
            path = Path(directory, relative_path)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        yield Revision(commit[:7] if commit.startswith(name) else f"{name} ({commit[:7]})", Workspace(Path(directory)))


def list_compared_methods(old: Revision, new: Revision) -> list[str]:
    """Return the built-in methods and the user's own models in either revision, except those that `new` deselects."""
    old_methods, new_methods = (
        parse_method_names(revision.params.get("methods", METHOD_NAMES)) for revision in (old, new)
    )
    deselected_names = {*METHOD_NAMES, *old_methods} - {*new_methods, *(new.params.get("predictions") or ())}
    names = dict.fromkeys([*METHOD_NAMES, *new.list_user_models(), *old.list_user_models()])
    return [name for name in names if name not in deselected_names]


def resolve_revision_range(workspace: Workspace, revision_range: str) -> tuple[str, str]:
    """Return the old and new revision of `a..b` or `a...b`. For `a...b`, the old one is their merge base."""
    old, separator, new = (part or "HEAD" for part in re.split(r"(\.{2,3})", revision_range, maxsplit=1))
    if separator == "...":
        revisions = (_resolve_experiment(workspace, name) for name in (old, new))
        message = f"{old!r} and {new!r} have no merge base. In a shallow clone, run `git fetch --unshallow`."
        old = _run_git(workspace, "merge-base", "--end-of-options", *revisions, error_message=message).decode().strip()
    return old, new


def _resolve_experiment(workspace: Workspace, name: str) -> str:
    """Return the Git reference of the DVC experiment `name`, or `name` itself if Git knows it or there is none.

    Experiments on different commits may share a name. The one on HEAD is preferred, and then the latest.
    """
    listing = _run_git(workspace, "for-each-ref", "--sort=-committerdate", "--format=%(refname)")
    references = listing.decode(errors="surrogateescape").splitlines()
    matches = [
        reference for reference in references if re.fullmatch(rf"refs/exps/\w\w/\w+/{re.escape(name)}", reference)
    ]
    if not matches or {f"refs/heads/{name}", f"refs/tags/{name}"}.intersection(references):
        return name
    head = _run_git(workspace, "rev-parse", "HEAD").decode().strip()
    return min(matches, key=lambda reference: f"/{head[:2]}/{head[2:]}/" not in reference)


def _iter_commit_files(workspace: Workspace, commit: str) -> Iterator[tuple[str, bytes]]:
    """Yield the path and content of each file in `commit` that `diff` reads.

    `git ls-tree` lists paths relative to the working directory, so `workspace` may be a subdirectory of a repository.
    """
    listing = _run_git(workspace, "ls-tree", "-r", "-z", commit).decode(errors="surrogateescape")
    entries = re.findall(r"(?:^|(?<=\0))100\d+ blob (\w+)\t([^\0]+)", listing)
    selected_entries = [
        (object_id, path)
        for object_id, path in entries
        if _DIFF_INPUT_PATH_PATTERN.fullmatch(path) and ".." not in path.split("/")
    ]
    object_ids_text = "".join(f"{object_id}\n" for object_id, _ in selected_entries)
    stream = io.BytesIO(_run_git(workspace, "cat-file", "--batch", stdin_text=object_ids_text))
    for _, path in selected_entries:
        size = int(stream.readline().split()[2])  # Each object is "<id> <type> <size>\n<content>\n".
        yield path, stream.read(size + 1)[:-1]


def _run_git(workspace: Workspace, *arguments: str, stdin_text: str = "", error_message: str = "") -> bytes:
    result = subprocess.run(("git", *arguments), cwd=workspace.root, input=stdin_text.encode(), capture_output=True)
    if result.returncode:
        raise AgelineError(
            error_message or f"`git {arguments[0]}` failed: {result.stderr.decode(errors='replace').strip()}"
        )
    return result.stdout
