"""`ageline summarize`: writes the summary of a video, its shot list as JSON, and its timeline as PNG."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from ..datasets.file_io import FileSlice, write_atomically, write_bytes, write_json
from ..datasets.hardware import get_thread_count, select_device
from ..datasets.progress import track_progress
from ..datasets.summaries.frame_sampling import SAMPLING_FPS
from ..datasets.video.encoder import CONTAINER_FORMATS, write_excerpt
from ..schemas.errors import AgelineError
from ..schemas.workspace import Workspace
from ..training.dsn.predict import Summarizer, VideoSummary
from .console import print_lines
from .output_files import check_outputs, translate_media_errors


def run_summarize(
    input_path: Path, output_path: Path, share: float | None, source: str | None, variant: str, overwrite: bool
) -> None:
    """Summarize `input_path`. `share` is the maximum fraction of its duration to keep (default: the model's)."""
    workspace = Workspace.find()
    if output_path.suffix.lower() not in CONTAINER_FORMATS:
        raise AgelineError(f"--output must end in one of {', '.join(CONTAINER_FORMATS)}, but is {output_path}.")
    shot_list_path = output_path.with_suffix(".json")
    timeline_path = output_path.with_suffix(".png")
    check_outputs(input_path, (output_path, shot_list_path, timeline_path), overwrite)
    summarizer = Summarizer(workspace.get_model_directory("dsn"), source, variant, select_device())
    video = FileSlice(str(input_path.absolute()), 0, input_path.stat().st_size, "")
    with translate_media_errors(input_path, output_path):
        summary = summarizer.summarize(video, share or summarizer.model.settings.share)
        spans = [(shot.start_s, shot.end_s) for shot in summary.shots]
        summary_s = sum(end_s - start_s for start_s, end_s in spans)
        with (
            write_atomically(output_path) as temporary_path,
            track_progress("Writing", round(summary_s)) as advance_progress,
            ThreadPoolExecutor(1) as pool,
        ):
            timeline_future = pool.submit(_render_summary_timeline, summary)
            container_format = CONTAINER_FORMATS[output_path.suffix.lower()]
            for written_s in write_excerpt(video, spans, temporary_path, container_format, get_thread_count("cpu")):
                advance_progress(written_s)
            write_bytes(timeline_path, timeline_future.result())
    shot_list = {
        "video": str(input_path),
        "source": summarizer.source,
        "variant": variant,
        "duration_s": round(summary.duration_s, 3),
        "summary_s": round(summary_s, 3),
        "shots": [asdict(shot) for shot in summary.shots],
        "scores_per_second": SAMPLING_FPS,
        "scores": summary.scores.round(4).tolist(),
    }
    write_json(shot_list_path, shot_list)
    print_lines(
        f"Kept {summary_s:.1f} s of {summary.duration_s:.1f} s. "
        f"Wrote {output_path}, {shot_list_path} and {timeline_path}."
    )


def _render_summary_timeline(summary: VideoSummary) -> bytes:
    from ..training.dsn.timeline import render_timeline_png

    return render_timeline_png(summary)
