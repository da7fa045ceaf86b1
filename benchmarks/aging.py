"""Times the whole `age` command, by default and with `--exact`. Run it on an idle machine, after `dvc repro`.

python benchmarks/aging.py clip    # 200 frames of a real speech at 512 px, in both modes
python benchmarks/aging.py large   # the default mode on one minute at 1080p, and on a 12-megapixel photo
"""

import sys
import tempfile
from pathlib import Path

import av
import cv2
import numpy as np
from measure import REPOSITORY_ROOT, measure_command

CLIP_PATH = REPOSITORY_ROOT / "data/raw/clips/WDA_AlexandriaOcasioCortez_000.mp4"


def measure_age_command(input_path, output_path, *options):
    return measure_command(
        REPOSITORY_ROOT, "ageline", "age", input_path, "--to", "56", "-o", output_path, "--overwrite", *options
    )


def benchmark_clip(directory):
    default_runs = [measure_age_command(CLIP_PATH, directory / "default.mp4") for _ in range(5)]
    default_s, default_gb = np.median(default_runs, axis=0)
    exact_s, exact_gb = measure_age_command(CLIP_PATH, directory / "exact.mp4", "--exact")
    print(f"age: default {default_s:.1f} s, {default_gb:.1f} GB; --exact {exact_s:.0f} s, {exact_gb:.1f} GB")
    print(f"age, default against --exact: speed ratio {exact_s / default_s:.1f}")


def benchmark_large_inputs(directory):
    video_path = directory / "large.mp4"
    photo_path = directory / "large.jpg"
    with av.open(str(CLIP_PATH)) as source, av.open(str(video_path), "w") as output:
        frames = [frame.to_ndarray(format="bgr24") for frame in source.decode(video=0)]
        stream = output.add_stream("libx264", 25, {"preset": "veryfast"}, width=1920, height=1080)
        for pixels in ((frames + frames[::-1]) * 4)[: 60 * 25]:
            padded = cv2.copyMakeBorder(cv2.resize(pixels, (1080, 1080)), 0, 0, 420, 420, cv2.BORDER_REPLICATE)
            output.mux(stream.encode(av.VideoFrame.from_ndarray(padded, "bgr24")))
        output.mux(stream.encode())
    cv2.imwrite(str(photo_path), cv2.resize(frames[0], (3464, 3464)))
    for title, input_path in (("One minute at 1080p", video_path), ("A 12-megapixel photo", photo_path)):
        elapsed_s, peak_gb = measure_age_command(input_path, input_path.with_stem("aged"))
        print(f"{title}: {elapsed_s:.1f} s, peak memory {peak_gb:.1f} GB")


BENCHMARKS = {"clip": benchmark_clip, "large": benchmark_large_inputs}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        BENCHMARKS[sys.argv[1]](Path(temporary_directory))
