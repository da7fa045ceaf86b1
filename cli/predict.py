"""`ageline predict`: estimates the age of each face in photos and videos."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..datasets.file_types import is_video, iter_media_files
from ..datasets.hardware import select_device
from ..datasets.progress import track_progress
from ..schemas.reasons import Reason, Rejected
from ..schemas.workspace import Workspace
from ..training.dldl.predict import Predictor
from .console import escape_unprintable, format_text_table

MAX_SMALL_JOB_PHOTOS = 100  # Up to this count, `AGELINE_DEVICE=auto` selects the CPU.


def run_predict(paths: list[Path], as_json: bool) -> int:
    """Print the predictions for `paths`. An unreadable file is reported and skipped, and makes the exit status 1."""
    workspace = Workspace.find()
    media_paths = list(iter_media_files(paths))
    is_small_job = len(media_paths) <= MAX_SMALL_JOB_PHOTOS and not any(map(is_video, media_paths))
    predictor = Predictor(workspace.root, select_device(is_small_job))
    results: list[dict[str, Any]] = []
    with track_progress("Predicting", len(media_paths)) as advance_progress:
        for path in media_paths:
            try:
                if path.is_dir():
                    raise Rejected(Reason.MISSING_FILE, "the directory has no photos or videos")
                results.append({"file": str(path), "faces": [asdict(face) for face in predictor.predict(path)]})
            except Rejected as rejected:
                results.append({"file": str(path), "faces": [], "error": rejected.detail})
                print(f"Error: {escape_unprintable(path)}: {rejected.detail}", file=sys.stderr)
            advance_progress(1)
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        print(_format_prediction_table(results, predictor.model.settings.coverage))
    return int(any("error" in result for result in results))


def _format_prediction_table(results: list[dict[str, Any]], coverage: float) -> str:
    has_timestamps = any(face["times_s"] for result in results for face in result["faces"])
    rows = [("file", "age", f"{100 * coverage:g}% interval", "box", "seen" if has_timestamps else "")]
    for result in results:
        file_name = escape_unprintable(result["file"])
        for face in result["faces"]:
            box = " ".join(map(str, face["box_xyxy"]))
            times_s = face["times_s"]
            time_range = f"{times_s[0]:.1f} to {times_s[-1]:.1f} s" if times_s else ""
            if face["reason"]:
                rows.append((file_name, "-", face["reason"], box, time_range))
            else:
                age_interval = f"{face['age_low']:.1f} to {face['age_high']:.1f}"
                rows.append((file_name, f"{face['age']:g}", age_interval, box, time_range))
        if not result["faces"]:
            rows.append((file_name, "-", "-", "error" if "error" in result else "no face", ""))
    return format_text_table(rows)
