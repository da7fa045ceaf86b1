"""`ageline match`: compares a photo with a second photo, or with every photo in a gallery directory."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import asdict
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

from ..datasets.faces.quality import QUALITY_REASONS
from ..datasets.file_types import is_video, iter_media_files
from ..datasets.hardware import Device, get_thread_count, select_device
from ..datasets.progress import track_progress
from ..flows.worker_pool import prepare_worker
from ..schemas.errors import AgelineError
from ..schemas.reasons import Reason, Rejected
from ..schemas.workspace import Workspace
from ..training.can.predict import DetectedFace, FaceMatch, FaceMatcher
from .console import escape_unprintable, format_text_table
from .predict import MAX_SMALL_JOB_PHOTOS

MIN_PHOTOS_PER_WORKER = 24  # A worker takes 1 to 2 s to start, which outweighs its gain on fewer photos.
UNUSABLE_FACE_REASONS = (Reason.NO_FACE, *QUALITY_REASONS)

MatchOutcome = tuple[FaceMatch, int] | Rejected
"""A photo's best match and its count of usable faces, or its rejection."""

_get_cached_matcher = cache(FaceMatcher)


def run_match(photo: Path, other: Path | None, gallery: Path | None, top: int, as_json: bool) -> int | None:
    if gallery:
        return match_gallery(Workspace.find(), photo, gallery, top, as_json)
    assert other, "the parser requires OTHER or --gallery"
    return match_pair(Workspace.find(), photo, other, as_json)


def match_pair(workspace: Workspace, probe_path: Path, candidate_path: Path, as_json: bool) -> None:
    """Print the probability that the main faces of the two photos show the same person."""
    matcher = FaceMatcher(workspace, select_device(is_small_job=True))
    probe = _detect_main_face(matcher, probe_path)
    match = matcher.find_best_match(probe, [_detect_main_face(matcher, candidate_path)])
    if as_json:
        print(json.dumps({"file": str(candidate_path)} | asdict(match), indent=2))
    else:
        print(f"Same person: {_format_match_probability(match)}, with prior odds of 1 to 1. Cosine {match.cosine:.2f}.")


def match_gallery(workspace: Workspace, probe_path: Path, gallery_directory: Path, max_rows: int, as_json: bool) -> int:
    """Print the photos in `gallery_directory`, ranked by their best match with the main face in `probe_path`.

    An unreadable photo is reported and skipped, and makes the returned exit status 1.
    """
    paths = [path for path in iter_media_files([gallery_directory]) if path.is_file() and not is_video(path)]
    paths = [path for path in paths if not (probe_path.exists() and path.samefile(probe_path))]
    if not (gallery_directory.is_dir() and paths):
        raise AgelineError(
            f"--gallery {escape_unprintable(gallery_directory)} is not a directory with photos other than PHOTO."
        )
    device = select_device(len(paths) <= MAX_SMALL_JOB_PHOTOS)
    probe = _detect_main_face(_get_cached_matcher(workspace, device), probe_path)
    outcomes = dict(zip(paths, _iter_match_outcomes(workspace, device, probe, paths), strict=True))
    matches = {path: outcome for path, outcome in outcomes.items() if not isinstance(outcome, Rejected)}
    rejects = {path: outcome for path, outcome in outcomes.items() if isinstance(outcome, Rejected)}
    face_count = sum(count for _, count in matches.values())
    ranking = [(path, match.apply_gallery_prior(face_count)) for path, (match, _) in matches.items()]
    ranking.sort(key=lambda item: -item[1].log_odds)
    errors = {path: reject.detail for path, reject in rejects.items() if reject.reason not in UNUSABLE_FACE_REASONS}
    for path, detail in errors.items():
        print(f"Error: {escape_unprintable(path)}: {detail}", file=sys.stderr)
    if as_json:
        results = [{"file": str(path)} | asdict(match) for path, match in ranking]
        results += [
            {"file": str(path), "error": reject.detail, "reason": reject.reason} for path, reject in rejects.items()
        ]
        print(json.dumps(results, indent=2))
    else:
        rows = [
            (
                escape_unprintable(path),
                _format_match_probability(match),
                f"{match.cosine:.2f}",
                " ".join(map(str, match.box_xyxy)),
            )
            for path, match in ranking[:max_rows]
        ]
        print(format_text_table([("file", "same person", "cosine", "box"), *rows]))
        print(f"The best {len(rows):,} of {len(ranking):,} photos, with prior odds of 1 to {face_count:,} per face.")
        reason_counts = Counter(reject.reason for path, reject in rejects.items() if path not in errors)
        if reason_counts:
            counts_text = ", ".join(f"{count:,} {reason}" for reason, count in sorted(reason_counts.items()))
            print(f"Not compared: {counts_text}.")
    return int(bool(errors))


def _iter_match_outcomes(
    workspace: Workspace, device: Device, probe: DetectedFace, paths: list[Path]
) -> Iterator[MatchOutcome]:
    """Yield the outcome for each of `paths` in order, using worker processes if there are enough photos."""
    worker_count = min(get_thread_count(device), len(paths) // MIN_PHOTOS_PER_WORKER)
    pool = ProcessPoolExecutor(worker_count, get_context("spawn"), prepare_worker) if worker_count > 1 else None
    match_photo = partial(_match_photo, workspace, device, probe)
    try:
        with track_progress("Matching", len(paths)) as advance_progress:
            for outcome in pool.map(match_photo, paths, chunksize=4) if pool else map(match_photo, paths):
                advance_progress(1)
                yield outcome
    except BrokenProcessPool as error:
        raise AgelineError("A worker process crashed, possibly because it ran out of memory.") from error
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)


def _match_photo(workspace: Workspace, device: Device, probe: DetectedFace, path: Path) -> MatchOutcome:
    matcher = _get_cached_matcher(workspace, device)
    try:
        faces = matcher.extract_all_faces(path)
        return (matcher.find_best_match(probe, faces), len(faces)) if faces else Rejected(Reason.NO_FACE, "no face")
    except Rejected as rejected:
        return rejected.copy()


def _detect_main_face(matcher: FaceMatcher, path: Path) -> DetectedFace:
    try:
        return matcher.extract_main_face(path)
    except Rejected as rejected:
        raise AgelineError(
            f"{escape_unprintable(path)}: {rejected.reason.replace('_', ' ')} ({rejected.detail})."
        ) from None


def _format_match_probability(match: FaceMatch) -> str:
    """Format as a whole percentage: calibration on a few dozen people does not support more digits."""
    percent = 100 * match.probability
    if percent > 99:
        return "over 99%"
    if percent < 1:
        return "under 1%"
    return f"{percent:.0f}%"
