"""Sources of annotated videos in their native layouts, and shards made from them."""

import io

import h5py
import numpy as np
from scipy.io import savemat

from ageline.datasets.cache import create_entry_id
from ageline.datasets.cleaning.selection import SampleSelection
from ageline.datasets.cleaning.summary_selection import add_annotated_samples
from ageline.datasets.file_io import FileSlice
from ageline.datasets.publishing import publish
from ageline.datasets.shards.writer import ShardPlan, assign_shards
from ageline.datasets.summaries.frame_sampling import open_frame_cache, save_sampled_frames
from ageline.schemas.build_settings import CropSettings, ShardSettings, SplitSettings


def encode_mat(**variables):
    buffer = io.BytesIO()
    savemat(buffer, variables)
    return buffer.getvalue()


def format_ratings_tsv(ratings):
    return "".join(f"{name}\tVT\t{','.join(map(str, row))}\n" for name, rows in ratings.items() for row in rows)


def encode_tvsum_mat(ratings, length_s):
    """Encode `ratings` as a MATLAB 7.3 file, which stores a struct's fields as columns of references."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        columns = {
            "video": [np.array([[ord(letter)] for letter in name], np.uint16) for name in ratings],
            "user_anno": [np.array(rows, float) for rows in ratings.values()],
            "length": [np.array([[length_s]], float)] * len(ratings),
        }
        for key, values in columns.items():
            references = [
                [file.create_dataset(f"#refs#/{key}{index}", data=value).ref] for index, value in enumerate(values)
            ]
            file.create_dataset(f"tvsum50/{key}", data=references, dtype=h5py.ref_dtype)
    return buffer.getvalue()


def encode_eccv16_h5(videos):
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        for key, arrays in videos.items():
            for name, values in arrays.items():
                file[f"{key}/{name}"] = values
    return buffer.getvalue()


def create_eccv16_video(seed, width=12, shot_count=20):
    """Return the arrays of an `eccv16` video whose annotators select the three shots with a high first feature."""
    rng = np.random.default_rng(seed)
    is_selected = rng.permutation(shot_count) < 3
    features = rng.normal(size=(shot_count, width))
    features[:, 0] = 3 * is_selected
    starts = 60 * np.arange(shot_count)
    return {
        "features": features.repeat(4, axis=0) + rng.normal(0, 0.1, (4 * shot_count, width)),
        "picks": 15 * np.arange(4 * shot_count),
        "user_summary": np.tile(is_selected.repeat(60), (3, 1)).astype(np.float32),
        "change_points": np.column_stack([starts, starts + 59]),
    }


def select_annotated_videos(workspace, *listings):
    items = [item for listing in listings for item in listing.annotated_videos]
    selection = SampleSelection()
    videos = [item.label.content for item in items if isinstance(item.label.content, FileSlice)]
    cache = open_frame_cache(workspace.cache_directory)
    save_sampled_frames(videos, cache.directory)
    cache.refresh()
    sampled_frames = {video.sha256: cache.get_outcome(create_entry_id(video)) for video in videos}
    add_annotated_samples(selection, items, sampled_frames, SplitSettings())
    return selection


def publish_selection(workspace, selection):
    staging_directory = publish.reset_staging_directory(workspace.dataset_directory)
    records_by_shard = assign_shards(selection.records, ShardSettings())
    shards = [
        ShardPlan.from_samples(shard_records, selection.files).write(staging_directory)
        for shard_records in records_by_shard.values()
    ]
    publish.publish_dataset(
        workspace.dataset_directory, CropSettings(), shards, publish.create_manifest_table(selection.records), []
    )
