"""Times whole builds of videos from a cold cache, and measures landmark jitter. Run it on an idle machine.

python benchmarks/videos.py [roster] [hd] [long] [jitter]     (default: all; they need the tests' speech videos)
"""

import os
import sys
import tempfile
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import stock
from measure import REPOSITORY_ROOT, fetch_pack_directory, measure_command

from ageline.datasets.hardware import count_usable_cores
from ageline.datasets.hashing import hash_file
from ageline.datasets.shards.reader import ClipReader
from ageline.datasets.video.decoder import read_frames

sys.path.append(str(REPOSITORY_ROOT / "tests"))
from support.paths import REAL_DATA_DIRECTORY
from support.server import serve_mock_site
from support.videos import create_file_slice, load_speech_frames, write_video
from support.web import serve_roster

BASELINE_CLIP_STRIDE = 4
USABLE_SEGMENT_START_S = 500


def compare_with_baseline(title, root, video_paths, elapsed_s, peak_gb):
    """Print the measurements of the build in `root`, and time the baseline on a sample of that build's clips."""
    path_by_checksum = {hash_file(path): path for path in video_paths}
    manifest = pd.read_parquet(root / "data/dataset/manifest.parquet")
    clips = sorted(
        zip(manifest["sha256"].map(path_by_checksum), manifest["start_s"], manifest["frames"].astype(int), strict=True)
    )
    ageline_rate = manifest["frames"].sum() / elapsed_s
    baseline_rate = stock.measure_throughput(
        stock.write_clip_shard, fetch_pack_directory(), clips[::BASELINE_CLIP_STRIDE], root, count_usable_cores()
    )
    print(
        f"{title}, cold cache: {len(clips)} clips in {elapsed_s:.0f} s, {ageline_rate:.0f} kept frames/s, "
        f"peak memory {peak_gb:.2f} GB"
    )
    print(
        f"{title}: baseline {baseline_rate:.1f} frames/s on 1 in {BASELINE_CLIP_STRIDE} clips; "
        f"speed ratio {ageline_rate / baseline_rate:.2f}"
    )


def benchmark_roster(root):
    """Build the built-in roster from a loopback server with a search endpoint and 100 byte-distinct videos."""
    (root / "params.yaml").write_text("clean: {remove_duplicates: false}\n")
    with serve_mock_site() as site:
        video_paths = list(serve_roster(site, root / "videos"))
        os.environ["AGELINE_MIRROR"] = site.url
        measure_command(root, "ageline", "add", "celebs", "--roster")
        cold_s, peak_gb = measure_command(root, "ageline", "build")
        site.requested_paths.clear()
        warm_s, _ = measure_command(root, "ageline", "build")
    compare_with_baseline("Roster", root, video_paths, cold_s, peak_gb)
    print(f"Roster, warm cache: {warm_s:.0f} s and {len(site.requested_paths)} requests")


def benchmark_hd_videos(root):
    """Build 40 videos of ten seconds at 1080p and 5 Mbit/s: byte-distinct copies of two speeches."""
    video_paths = []
    rows = ["file,person,birth_year,interview_year"]
    for name in ("Noem", "Blunt"):
        frames = (cv2.resize(frame, (1080, 1080)) for frame in load_speech_frames(name)[:250])
        padded_frames = (cv2.copyMakeBorder(frame, 0, 0, 420, 420, cv2.BORDER_REPLICATE) for frame in frames)
        original_path = write_video(
            root / f"{name}.mp4", padded_frames, preset="veryfast", crf="12", maxrate="5M", bufsize="5M"
        )
        for copy_index in range(20):
            copy_path = root / f"{name}{copy_index}.mp4"
            mp4_padding_box = (8 + copy_index).to_bytes(4) + b"free" + bytes(copy_index)
            copy_path.write_bytes(original_path.read_bytes() + mp4_padding_box)
            video_paths.append(copy_path)
            rows.append(f"{copy_path.name},{name},1950,2020")
    (root / "hd.csv").write_text("\n".join(rows))
    settings = "sources: {hd: {kind: interviews, path: hd.csv}}\nclean: {remove_duplicates: false}\n"
    (root / "params.yaml").write_text(settings)
    compare_with_baseline("1080p", root, video_paths, *measure_command(root, "ageline", "build"))


def benchmark_long_video(root):
    """Build ten minutes at 720p with one usable segment. The rest has no face, two faces, or shots too short to use."""
    first_speaker = load_speech_frames("Noem")
    second_speaker = load_speech_frames("reagan")

    def render_frame(frame_index):
        canvas = np.full((720, 1280, 3), 60, np.uint8)
        time_s = frame_index // 25
        if USABLE_SEGMENT_START_S <= time_s < USABLE_SEGMENT_START_S + 9:
            frames_by_left_edge = {400: load_speech_frames("Blunt")}
        else:
            alternating_speaker = first_speaker if time_s // 4 % 2 else second_speaker
            layouts = [{}, {100: first_speaker, 700: second_speaker}, {400: alternating_speaker}]
            frames_by_left_edge = layouts[time_s // 20 % 3]
        for left, frames in frames_by_left_edge.items():
            canvas[120:600, left : left + 480] = cv2.resize(frames[frame_index % 250], (480, 480))
        return canvas

    write_video(root / "long.mp4", map(render_frame, range(600 * 25)))
    (root / "long.csv").write_text("file,person,birth_year,interview_year\nlong.mp4,Speaker,1950,2020\n")
    (root / "params.yaml").write_text("sources: {long: {kind: interviews, path: long.csv}}\n")
    elapsed_s, peak_gb = measure_command(root, "ageline", "build")
    (start_s,) = pd.read_parquet(root / "data/dataset/manifest.parquet")["start_s"]
    print(
        f"Long video: the clip starts at {start_s:g} s (expected {USABLE_SEGMENT_START_S} s); "
        f"built in {elapsed_s:.0f} s, peak memory {peak_gb:.2f} GB"
    )


def benchmark_landmark_jitter(root):
    """Compare each clip's landmarks with insightface's per-frame detections.

    Jitter is the RMS of the second differences. The lag is the frame offset at which the two sequences differ least.
    """
    table_path = REAL_DATA_DIRECTORY / "clips/clips.csv"
    (root / "params.yaml").write_text(f"sources: {{clips: {{kind: interviews, path: '{table_path}'}}}}\n")
    measure_command(root, "ageline", "build")
    reader = ClipReader(root / "data/dataset")
    face_analysis = stock.create_face_analysis(fetch_pack_directory())
    for row, record in enumerate(reader.records.to_pylist()):
        landmarks = reader[row]["landmarks_xy"]
        frames = read_frames(create_file_slice(table_path.with_name(record["origin"])), record["start_s"])
        baseline_landmarks = np.array(
            [
                stock.get_largest_face(face_analysis.get(frame.get_pixels()[..., ::-1].copy())).kps.ravel()
                for frame in islice(frames, len(landmarks))
            ]
        )
        jitter = np.linalg.norm(np.diff(landmarks, 2, axis=0))
        baseline_jitter = np.linalg.norm(np.diff(baseline_landmarks, 2, axis=0))
        lags = range(-3, 4)
        errors = [
            np.std(np.roll(landmarks, -lag, axis=0)[3:-3] - baseline_landmarks[3:-3], axis=0).mean() for lag in lags
        ]
        print(
            f"{record['origin']}: jitter {jitter / baseline_jitter:.2f} times that of per-frame detection, "
            f"lag {lags[np.argmin(errors)]} frames"
        )


BENCHMARKS = {
    "roster": benchmark_roster,
    "hd": benchmark_hd_videos,
    "long": benchmark_long_video,
    "jitter": benchmark_landmark_jitter,
}

if __name__ == "__main__":
    os.environ["AGELINE_FACE_MODELS"] = str(fetch_pack_directory())
    for benchmark_name in sys.argv[1:] or BENCHMARKS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            BENCHMARKS[benchmark_name](Path(temporary_directory))
