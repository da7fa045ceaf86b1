"""The kinds that read annotated videos for summarization: TVSum, SumMe and the `eccv16` feature files."""

import io
import json
import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...schemas.errors import AgelineError
from ...schemas.reasons import Reason, Rejected
from ..file_io import FileSlice
from ..file_types import VIDEO_SUFFIXES, normalize_file_name
from ..summaries.annotation import AnnotatedVideo, Annotation, parse_float_array, validate_scores, validate_shot_bounds
from ..tables.formats import decode_text
from .base import About, Entry, Kind, get_stem, read_matlab

TVSUM_MATLAB_SUFFIX = "tvsum50.mat"
TVSUM_TABLE_SUFFIXES = ("anno.tsv", "anno.csv", "anno.txt")
MIN_RATING_COUNT = 3  # A line with fewer numbers is a title or a header.
_RATING_PATTERN = re.compile(r" *-?([0-9]+\.?[0-9]*|\.[0-9]+) *")


class _VideoRatings(NamedTuple):
    """The unvalidated annotation of one TVSum video. `scores` has one row per annotator."""

    scores: Any
    duration_s: Any = None


class AnnotatedVideoKind(Kind):
    """Pairs each video file with the annotation of the same name. A video in several formats is one input."""

    @abstractmethod
    def list_titles(self) -> list[str]:
        """Return the titles of the annotated videos, in the source's order."""

    @abstractmethod
    def annotate_video(self, title: str, video: FileSlice) -> AnnotatedVideo:
        """Return `video` with the annotation of `title`, or raise `Rejected`."""

    def entries(self) -> Iterator[Entry]:
        titles = self.list_titles()
        video_by_stem: dict[str, str] = {}
        for name in sorted(self.named(*VIDEO_SUFFIXES), key=lambda name: not name.lower().endswith(".mp4")):
            video_by_stem.setdefault(normalize_file_name(get_stem(name)), name)
        for title in titles:
            name = video_by_stem.pop(normalize_file_name(title), "")
            yield Entry(name or title, name, {"title": title})
        yield from (Entry(name, name) for name in video_by_stem.values())

    def describe(self, entry: Entry) -> AnnotatedVideo:
        if "title" not in entry.cells:
            raise Rejected(Reason.BAD_LABEL, "the video has no annotation")
        video = self.files.blob(entry.file) if entry.file else None
        if not video:
            raise Rejected(Reason.MISSING_FILE, "no video file has this annotation's name")
        return self.annotate_video(entry.cells["title"], video)


class Tvsum(AnnotatedVideoKind):
    """Reads `video/<id>.mp4`, with 20 annotators' ratings of each frame in a `.mat` or `.tsv` file.

    The published archive contains nested zips. The standard shots (`shot_TVSum.mat`) and folds (`folds.json`)
    identify a video by its position in the annotation file.
    """

    about = About(
        "TVSum",
        "Song, Vallmitjana, Stent and Jaimes, TVSum: Summarizing Web Videos Using Titles, CVPR 2015",
        "Videos CC BY 3.0; annotations for research",
        "https://people.csail.mit.edu/yalesong/tvsum/",
    )

    def fits(self) -> bool:
        table_suffixes = (f"tvsum50-{suffix}" for suffix in TVSUM_TABLE_SUFFIXES)
        return bool(self.named(TVSUM_MATLAB_SUFFIX, *table_suffixes)) or super().fits()

    def list_titles(self) -> list[str]:
        return list(self._ratings)

    def annotate_video(self, title: str, video: FileSlice) -> AnnotatedVideo:
        video_index = self._video_indices[title]
        ratings = self._ratings[title]
        scores = validate_scores(parse_float_array(ratings.scores, "the annotation", 2))
        shot_bounds = None
        if self._shot_boundaries:
            if video_index >= len(self._shot_boundaries):
                raise Rejected(Reason.BAD_LABEL, f"shot_boundaries has no entry for video {video_index + 1}")
            boundaries = parse_float_array(self._shot_boundaries[video_index], "shot_boundaries", 1)
            shot_bounds = validate_shot_bounds(boundaries, scores.shape[1])
        f_score_by = self.source.f_score_by or "mean"
        annotation = Annotation(scores=scores, rated=True, f_score_by=f_score_by, bounds=shot_bounds)
        duration_s = None
        if ratings.duration_s is not None:
            duration_s = float(parse_float_array(ratings.duration_s, "length", 1)[0])
        fold = self._folds.get(f"video_{video_index + 1}")
        return AnnotatedVideo(content=video, annotation=annotation, title=title, duration_s=duration_s, fold=fold)

    def _find_file(self, *suffixes: str) -> tuple[str, FileSlice] | None:
        """Return the name and content of the first file whose name ends with one of `suffixes`."""
        for name in self.named(*suffixes):
            if file := self.files.blob(name):
                return name, file
        return None

    @cached_property
    def _ratings(self) -> dict[str, _VideoRatings]:
        if matlab_file := self._find_file(TVSUM_MATLAB_SUFFIX):
            return _read_hdf5_ratings(*matlab_file)
        if table_file := self._find_file(*TVSUM_TABLE_SUFFIXES):
            return _read_text_ratings(*table_file)
        raise AgelineError(f"{self.source.path} contains no ydata-tvsum50.mat and no ydata-tvsum50-anno.tsv.")

    @cached_property
    def _video_indices(self) -> dict[str, int]:
        return {title: index for index, title in enumerate(self._ratings)}

    @cached_property
    def _shot_boundaries(self) -> list[Any]:
        shots_file = self._find_file("shot_tvsum.mat")
        if not shots_file:
            return []
        name, file = shots_file
        boundaries = read_matlab(file, "shot_boundaries").get("shot_boundaries")
        if boundaries is None:
            raise AgelineError(f"{name} is corrupt, or has no variable shot_boundaries.")
        return list(boundaries.ravel())

    @cached_property
    def _folds(self) -> dict[str, tuple[int, int]]:
        """Maps a key such as `video_1` to the index of the fold that tests it, and the fold count."""
        folds_file = self._find_file("folds.json")
        if not folds_file:
            return {}
        name, file = folds_file
        try:
            folds = [[key.strip().lower() for key in fold["test_keys"]] for fold in json.loads(file.read())]
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise AgelineError(f"{name} must be a JSON list of folds, each with its test_keys.") from error
        fold_by_key = {key: (fold_index, len(folds)) for fold_index, keys in enumerate(folds) for key in keys}
        if len(fold_by_key) < sum(map(len, folds)):
            raise AgelineError(f"{name} lists a video in the test_keys of two folds. Folds must be disjoint.")
        unknown_keys = fold_by_key.keys() - {f"video_{index + 1}" for index in self._video_indices.values()}
        if unknown_keys:
            raise AgelineError(
                f"{name} lists {min(unknown_keys)!r}, but the keys are video_1 to video_{len(self._video_indices)}."
            )
        return fold_by_key


class Summe(AnnotatedVideoKind):
    """Reads `videos/<name>.mp4`, with the frames that each annotator selected in `GT/<name>.mat`."""

    about = About(
        "SumMe",
        "Gygli, Grabner, Riemenschneider and Van Gool, Creating Summaries from User Videos, ECCV 2014",
        "Research use",
        "https://data.vision.ee.ethz.ch/cvl/SumMe/SumMe.zip",
    )

    def list_titles(self) -> list[str]:
        return list(self._annotation_paths)

    def annotate_video(self, title: str, video: FileSlice) -> AnnotatedVideo:
        path = self._annotation_paths[title]
        variables = read_matlab(self.files.blob(path), "user_score", "FPS")
        scores = validate_scores(parse_float_array(variables.get("user_score"), f"user_score in {path}", 2).T > 0)
        fps = float(parse_float_array(variables.get("FPS"), f"FPS in {path}", 1)[0])
        if fps <= 0:
            raise Rejected(Reason.BAD_LABEL, f"FPS in {path} is {fps:g}, but must be positive")
        annotation = Annotation(scores=scores, rated=False, f_score_by=self.source.f_score_by or "max")
        return AnnotatedVideo(
            content=video, annotation=annotation, title=title, duration_s=annotation.frame_count / fps
        )

    @cached_property
    def _annotation_paths(self) -> dict[str, str]:
        return {get_stem(path): path for path in self.named(".mat")}


class Eccv16(Kind):
    """Reads an `.h5` file of Zhang et al. (ECCV 2016), which has one group per video and features instead of frames."""

    about = About(
        "Features in the eccv16 layout",
        "Zhang, Chao, Sha and Grauman, Video Summarization with Long Short-term Memory, ECCV 2016",
        "Those of the videos' own data set",
    )

    def fits(self) -> bool:
        names = self.named(".h5", ".hdf5")
        # `describe` raises without `f_score_by`, which must not prevent detection.
        configured_kind = type(self)(self.source.copy_with(f_score_by="mean"), self.files)
        return len(names) > 1 or (bool(names) and Kind.fits(configured_kind))

    def entries(self) -> Iterator[Entry]:
        import h5py

        selected_name = self.source.labels or self.files.entry_file
        names = [selected_name] if selected_name else self.named(".h5", ".hdf5")
        if len(names) > 1:
            raise AgelineError(
                f"{self.source.path} contains several HDF5 files ({', '.join(names[:6])}). Select one with --labels."
            )
        for name in names:
            file = self.files.blob(name)
            if not file:
                raise AgelineError(f"{self.source.path} contains no file {name}.")
            try:
                self._hdf5_file: Any = h5py.File(io.BytesIO(file.read()))
                group_names = list(self._hdf5_file)
            except (OSError, RuntimeError) as error:
                raise AgelineError(f"{name} is truncated or is not an HDF5 file.") from error
            yield from (Entry(group_name, name) for group_name in group_names)

    def describe(self, entry: Entry) -> AnnotatedVideo:
        try:
            group = dict(self._hdf5_file[entry.origin].items())
            title = np.ravel(group["video_name"][()])[0] if "video_name" in group else None
        except (OSError, KeyError, AttributeError, TypeError, IndexError, RuntimeError) as error:
            raise Rejected(Reason.BAD_LABEL, "the entry is not an HDF5 group of arrays") from error
        features = parse_float_array(group.get("features"), "features", 2)
        step_arrays = {
            name: parse_float_array(group[name], name, 1) for name in ("picks", "gtscore", "gtsummary") if name in group
        }
        for name, values in step_arrays.items():
            if len(values) != len(features):
                raise Rejected(
                    Reason.BAD_LABEL, f"{name} has {len(values):,} values, but features has {len(features):,} rows"
                )
        has_user_summary = "user_summary" in group
        if has_user_summary:
            scores = parse_float_array(group["user_summary"], "user_summary", 2) > 0
            picks = parse_float_array(step_arrays.get("picks"), "picks", 1)
        else:  # The OVP and YouTube files have only a consensus score.
            scores = parse_float_array(step_arrays.get("gtscore"), "user_summary", 1)[None]
            picks = np.arange(len(features))
        if len(picks) < 2 or picks[0] < 0 or (np.diff(picks) < 0).any() or picks[-1] > scores.shape[1]:
            raise Rejected(
                Reason.BAD_LABEL, f"picks must be two or more ascending frame indices from 0 to {scores.shape[1]:,}"
            )
        if has_user_summary and len(scores) > 1 and not self.source.f_score_by:
            raise AgelineError(
                f"{self.source.path} does not specify how F-scores are aggregated over annotators. Set the source's "
                "`f_score_by` (--f-score-by) to max, as for SumMe, or to mean, as for TVSum."
            )
        has_shots = "change_points" in group and has_user_summary
        annotation = Annotation(
            scores=validate_scores(scores),
            rated=not has_user_summary,
            f_score_by=self.source.f_score_by or "mean",
            bounds=_parse_change_points(group["change_points"], scores.shape[1]) if has_shots else None,
            picks=picks.astype(int).clip(max=scores.shape[1] - 1),
            importance=step_arrays.get("gtscore"),
            keyframes=step_arrays["gtsummary"] > 0 if "gtsummary" in step_arrays else None,
        )
        title = title.decode(errors="replace") if isinstance(title, bytes) else None
        return AnnotatedVideo(content=features, annotation=annotation, title=title)


def _read_hdf5_ratings(name: str, file: FileSlice) -> dict[str, _VideoRatings]:
    """Return the ratings by video title from TVSum's MATLAB 7.3 file."""
    import h5py

    try:
        # The file stays open, so that each video's ratings are read only when they are needed.
        hdf5_file: Any = h5py.File(io.BytesIO(file.read()))
        columns = (
            [hdf5_file[reference] for reference in hdf5_file["tvsum50"][key][()].ravel()]
            for key in ("video", "user_anno", "length")
        )
        return {
            "".join(map(chr, np.ravel(title))): _VideoRatings(scores, duration_s)
            for title, scores, duration_s in zip(*columns, strict=True)
        }
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise AgelineError(f"{name} is corrupt, or is not TVSum's MATLAB 7.3 file.") from error


def _read_text_ratings(name: str, file: FileSlice) -> dict[str, _VideoRatings]:
    """Return the ratings by video title from a text file with one line per annotator and video.

    A line has a title, a category and ratings. Other lines, such as headers, are skipped. A spreadsheet program may
    have quoted the cells, changed the separators and padded the rows.
    """
    rows_by_title = defaultdict(list)
    first_spellings: dict[str, str] = {}
    for line in decode_text(file.read(), name).splitlines():
        title, ratings = _parse_ratings_line(line.rstrip(" \t,;|"))
        if np.isfinite(ratings).sum() >= MIN_RATING_COUNT:
            rows_by_title[first_spellings.setdefault(normalize_file_name(title), title)].append(ratings)
    if not rows_by_title:
        raise AgelineError(f"{name} has no line with a video's name, its category and its ratings.")
    return {title: _VideoRatings(rows) for title, rows in rows_by_title.items()}


def _parse_ratings_line(line: str) -> tuple[str, np.ndarray]:
    """Return the title and the ratings in `line`. An empty or non-numeric rating is NaN."""
    separator = next((character for character in "\t;|" if character in line), ",")
    cell_regex = rf' *("[^"]*"|[^"{separator}]*) *[{separator}]'
    match = re.fullmatch(rf"{cell_regex}(?:{cell_regex})?(.*)", line)
    if not match:
        return "", np.empty(0)
    ratings_text = match[3].replace('"', "")
    if separator in ratings_text:
        cells = [cell.replace(",", ".") for cell in ratings_text.split(separator)]
    else:
        cells = ratings_text.split(",")
    ratings = np.array([cell if _RATING_PATTERN.fullmatch(cell) else "nan" for cell in cells], np.float32)
    return match[1].strip(' "'), ratings


def _parse_change_points(change_points: Any, frame_count: int) -> np.ndarray:
    """Return the shot bounds from `change_points`, whose rows are each shot's first and last frame index."""
    shots = parse_float_array(change_points, "change_points", 2)
    return validate_shot_bounds(np.append(shots[:, 0], shots[-1, -1] + 1), frame_count)
