"""Plots a summary: the scores over time, the selected shots, and the key frames of those with the highest scores."""

import io
import math

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from ...datasets.faces.crop import decode_crop
from ...datasets.summaries.frame_sampling import SAMPLING_FPS
from .predict import VideoSummary

MAX_TIMELINE_KEY_FRAMES = 18
KEY_FRAME_COLUMN_COUNT = 6
TIMELINE_WIDTH_INCHES = 12
SCORE_PLOT_HEIGHT_INCHES = 2.6
SCORE_LINE_COLOR = "#1f4e79"
SELECTED_SHOT_COLOR = "#f2a33c"


def render_timeline_png(summary: VideoSummary) -> bytes:
    """Return a PNG of the score plot above a grid of up to MAX_TIMELINE_KEY_FRAMES key frames, in time order."""
    shots = summary.shots
    shown_indices = sorted(sorted(range(len(shots)), key=lambda index: -shots[index].score)[:MAX_TIMELINE_KEY_FRAMES])
    row_count = math.ceil(len(shown_indices) / KEY_FRAME_COLUMN_COUNT)
    row_height_inches = TIMELINE_WIDTH_INCHES / KEY_FRAME_COLUMN_COUNT / max(summary.aspect_ratio, 1) + 0.3
    grid_height_inches = row_count * row_height_inches
    figure = Figure((TIMELINE_WIDTH_INCHES, SCORE_PLOT_HEIGHT_INCHES + grid_height_inches), layout="constrained")
    height_ratios = (SCORE_PLOT_HEIGHT_INCHES, grid_height_inches)
    score_figure, grid_figure = figure.subfigures(2, squeeze=False, height_ratios=height_ratios)[:, 0]

    score_axes = score_figure.subplots()
    times_s = np.arange(len(summary.scores)) / SAMPLING_FPS
    score_axes.plot(times_s, summary.scores, color=SCORE_LINE_COLOR, linewidth=1.2)
    for shot in shots:
        score_axes.axvspan(shot.start_s, shot.end_s, color=SELECTED_SHOT_COLOR, alpha=0.45, linewidth=0)
    score_axes.set(xlim=(0, summary.duration_s), ylabel="Score")
    score_axes.set_title(_format_title_message(summary, len(shown_indices)), loc="left")
    score_axes.xaxis.set_major_locator(MaxNLocator(steps=(1, 3, 6, 10), integer=True))
    score_axes.xaxis.set_major_formatter(FuncFormatter(lambda time_s, _: _format_timestamp(time_s)))
    score_axes.spines[["top", "right"]].set_visible(False)

    grid_axes = np.ravel(grid_figure.subplots(row_count, KEY_FRAME_COLUMN_COUNT))
    for axes in grid_axes:
        axes.set_axis_off()
    for axes, index in zip(grid_axes, shown_indices, strict=False):
        shot = shots[index]
        axes.imshow(decode_crop(summary.key_frames[index]), aspect=1 / summary.aspect_ratio)
        axes.set_title(f"{_format_timestamp(shot.start_s)} to {_format_timestamp(shot.end_s)}", fontsize=10)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def _format_title_message(summary: VideoSummary, key_frame_count: int) -> str:
    shot_count = len(summary.shots)
    selected_s = sum(shot.end_s - shot.start_s for shot in summary.shots)
    message = f"{_format_timestamp(selected_s)} of {_format_timestamp(summary.duration_s)} kept, in {shot_count} "
    message += "shots (shaded)" if shot_count > 1 else "shot (shaded)"
    if key_frame_count < shot_count:
        message += f"; key frames of the best {key_frame_count}"
    return message


def _format_timestamp(time_s: float) -> str:
    """Return `m:ss`, or `h:mm:ss` from one hour on."""
    minutes, seconds = divmod(round(time_s), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}" if minutes >= 60 else f"{minutes}:{seconds:02d}"
