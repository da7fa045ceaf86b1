"""`ageline doctor`: checks the prerequisites of `dvc repro`, without downloading anything."""

import shutil
from collections.abc import Callable, Iterator
from functools import partial

from ..datasets.download.address_guard import TrustedHosts
from ..datasets.download.site_throttle import get_site_name
from ..datasets.faces.model_pack import find_pack
from ..datasets.hardware import count_usable_cores, select_device
from ..datasets.overrides.corrections import read_corrections
from ..datasets.overrides.denylist import Denylist
from ..datasets.publishing.publish import is_source_published
from ..datasets.publishing.validation import iter_max_loss_messages
from ..datasets.sources.collect import collect_inputs
from ..datasets.sources.input_record import SourceListing
from ..datasets.storage.location import open_source_files
from ..schemas.errors import AgelineError
from ..schemas.params import Params, load_params
from ..schemas.workspace import Workspace
from .console import print_lines
from .pipeline_files import create_pipeline
from .pipeline_updates import add_missing_entries, check_method_stages
from .yaml_editor import YamlEditor

# Estimated disk usage per input of the cache, the shards and DVC's copy of the shards, with default settings.
DISK_BYTES_PER_PHOTO = 100e3
DISK_BYTES_PER_VIDEO = 30e6
DISK_RESERVE_BYTES = 1e9
# Estimated size of one downloaded file.
DOWNLOADED_PHOTO_BYTES = 200e3
DOWNLOADED_VIDEO_BYTES = 100e6

DiagnosticCheck = Callable[[], str]
"""Returns a status message, or raises `AgelineError`."""


class NonFatalCheckError(AgelineError):
    """A finding that is printed as a note, because it does not make a build fail."""


def run_doctor() -> int:
    """Run every check and print its result. Return 1 if any check reports a problem."""
    workspace = Workspace.find()
    problem_count = 0
    for check_name, run_check in _iter_diagnostic_checks(workspace):
        try:
            message = run_check()
            status = "ok"
        except NonFatalCheckError as error:
            message = str(error)
            status = "note"
        except (AgelineError, OSError) as error:
            message = str(error)
            status = "PROBLEM"
            problem_count += 1
        print_lines(f"{status:<8}{check_name}: " + message.replace("\n", "\n        "))
    print_lines(f"Problems found: {problem_count}." if problem_count else "No problems found.")
    return int(bool(problem_count))


def _iter_diagnostic_checks(workspace: Workspace) -> Iterator[tuple[str, DiagnosticCheck]]:
    """Yield each check with its name. Run each before requesting the next: later checks use earlier results."""
    params: Params | None = None
    listings: dict[str, SourceListing] = {}

    def check_settings() -> str:
        nonlocal params
        params = load_params(workspace.params_path)
        return "params.yaml is valid."

    yield "Programs", _check_programs
    yield "Device", lambda: f"{select_device().upper()}, with {count_usable_cores()} cores."
    yield "Settings", check_settings
    if params is None:
        return
    yield "Pipeline", partial(_check_pipeline, workspace, params)
    yield "Overrides", partial(_check_overrides, workspace, params)
    for name in params.sources:
        yield f"Source {name}", partial(_check_source, workspace, params, name, listings)
    yield "Face models", partial(_check_face_models, workspace, params)
    yield "Backbones", partial(_check_backbones, params)
    yield "Trained models", partial(_check_trained_models, workspace, params)
    yield "Disk", partial(_check_disk_space, workspace, listings)
    yield "yt-dlp", partial(_check_ytdlp, workspace, params, listings)


def _check_programs() -> str:
    missing_programs = [name for name in ("git", "dvc", "ageline") if not shutil.which(name)]
    if missing_programs:
        raise AgelineError(
            f"Not on PATH: {', '.join(missing_programs)}. Install Git, and activate Ageline's environment."
        )
    return "git, dvc and ageline are on PATH."


def _check_pipeline(workspace: Workspace, params: Params) -> str:
    if not (workspace.root / "dvc.yaml").is_file():
        raise AgelineError("There is no dvc.yaml. Run `ageline upgrade` to create it.")
    check_method_stages(workspace, params)
    missing_entries = add_missing_entries(YamlEditor(workspace.root / "dvc.yaml"), create_pipeline(params.methods))
    if missing_entries:
        raise NonFatalCheckError(
            f"dvc.yaml lacks {len(missing_entries)} entries, such as {missing_entries[0]}. "
            "Run `ageline upgrade` to add them."
        )
    return "dvc.yaml is up to date."


def _check_overrides(workspace: Workspace, params: Params) -> str:
    request_count = len(set(Denylist(workspace).line_number_by_hash.values()))
    return f"{len(read_corrections(workspace, params.sources))} corrections, and {request_count} `forget` requests."


def _check_source(workspace: Workspace, params: Params, name: str, listings: dict[str, SourceListing]) -> str:
    """Check the source `name`, and store its listing in `listings` for later checks."""
    source = params.sources[name]
    files = open_source_files(source.path, workspace)
    if not files:
        message = f"The source path {source.path} does not exist"
        if is_source_published(workspace.dataset_directory, name):
            raise NonFatalCheckError(f"{message}, so its published samples will be carried over.")
        if source.url or source.optional:
            raise NonFatalCheckError(f"{message}, so the source will be {'downloaded' if source.url else 'skipped'}.")
        raise AgelineError(f"{message}. Put the data there, or correct sources.{name}.path in params.yaml.")
    listing = collect_inputs(name, source, files, workspace)
    listings[name] = listing
    violations = list(iter_max_loss_messages({name: listing.input_count}, listing.rejects, params.sources, workspace))
    if violations:
        raise AgelineError("\n".join(violations))
    return f"{listing.input_count:,} inputs, {listing.input_count - len(listing.rejects):,} of them usable so far."


def _check_face_models(workspace: Workspace, params: Params) -> str:
    if params.faces.backend == "supplied":
        return "Not needed, since faces.backend=supplied takes the landmarks from the sources."
    model_paths = find_pack(params.faces, workspace.cache_directory)
    if not model_paths:
        raise NonFatalCheckError(
            f"The next build downloads {params.faces.pack}. Without network access, set AGELINE_FACE_MODELS."
        )
    from ..datasets.faces.backend import load_backend

    load_backend(params.faces, workspace.cache_directory, select_device())
    return f"Loaded from {model_paths[0].parent}."


def _check_backbones(params: Params) -> str:
    from huggingface_hub import try_to_load_from_cache

    names = sorted(set(_iter_timm_names(params.model_dump(include=set(params.methods) - set(params.plugin_methods)))))
    if params.faces.backend == "supplied" and params.faces.network not in names:
        names.append(params.faces.network)
    missing_names = [name for name in names if not try_to_load_from_cache(f"timm/{name}", "model.safetensors")]
    if missing_names:
        raise NonFatalCheckError(f"A method that needs {' or '.join(missing_names)} downloads it from Hugging Face.")
    return f"{', '.join(names)} are in the Hugging Face cache." if names else "No method needs one."


def _iter_timm_names(settings: dict[str, object]) -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _iter_timm_names(value)
        elif key in ("backbone", "network") and isinstance(value, str) and "." in value:
            yield value


def _check_trained_models(workspace: Workspace, params: Params) -> str:
    from safetensors import SafetensorError, safe_open

    weight_paths = {
        method: sorted(workspace.get_model_directory(method).rglob("*.safetensors")) for method in params.methods
    }
    for method_paths in weight_paths.values():
        for path in method_paths:
            try:
                safe_open(path, "numpy")
            except SafetensorError as error:
                raise AgelineError(f"{path} is damaged. Run `dvc checkout` or `dvc repro`.") from error
    return f"{', '.join(method for method in params.methods if weight_paths[method]) or 'none yet'}."


def _check_disk_space(workspace: Workspace, listings: dict[str, SourceListing]) -> str:
    """Compare the free disk space with the estimated size of the sources that have no shards yet."""
    required_bytes = DISK_RESERVE_BYTES
    for name, listing in listings.items():
        if not any(workspace.dataset_directory.glob(f"*/{name}-*-000000.tar")):
            remote_photo_count = len(listing.url_photos)
            photo_count = len(listing.photos) + remote_photo_count
            remote_video_count = sum(not record.label.video for record in listing.videos)
            video_count = len(listing.videos) + len(listing.annotated_videos)
            required_bytes += DISK_BYTES_PER_PHOTO * photo_count + DOWNLOADED_PHOTO_BYTES * remote_photo_count
            required_bytes += DISK_BYTES_PER_VIDEO * video_count + DOWNLOADED_VIDEO_BYTES * remote_video_count
    free_bytes = min(
        shutil.disk_usage(path).free
        for path in (workspace.root, workspace.cache_directory, workspace.dataset_directory)
        if path.exists()
    )
    message = f"{free_bytes / 1e9:,.1f} GB are free, and the next run needs about {required_bytes / 1e9:,.1f} GB."
    if free_bytes < required_bytes:
        raise AgelineError(f"{message} Free disk space: `dvc gc --workspace` deletes the data of other commits.")
    return message


def _check_ytdlp(workspace: Workspace, params: Params, listings: dict[str, SourceListing]) -> str:
    from ..datasets.download.ytdlp import YT_DLP_VERSION, YtDlpSession, require_js_runtime

    YtDlpSession(params.download, workspace.root, TrustedHosts())  # Raises if the cookie file is unreadable.
    remote_interviews = [
        record.label for listing in listings.values() for record in listing.videos if not record.label.video
    ]
    sites = {get_site_name(interview.url or params.download.search) for interview in remote_interviews}
    try:
        require_js_runtime("https://youtube.com/")
    except AgelineError as error:
        if "youtube.com" in sites:
            raise
        raise NonFatalCheckError(f"No source downloads from YouTube, so this can be ignored: {error}") from None
    return f"Version {YT_DLP_VERSION}, with a JavaScript runtime for YouTube."
