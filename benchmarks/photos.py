"""Times whole builds of photos from a cold cache, against the baseline in `stock.py`. Run it on an idle machine.

python benchmarks/photos.py [public] [large] [groups] [small] [cores] [scale]     (default: all except scale)
"""

import json
import os
import sys
import tempfile
from itertools import product
from pathlib import Path

import stock
import synthetic_photos
from measure import fetch_pack_directory, measure_command

from ageline.datasets.hardware import count_usable_cores
from ageline.datasets.sources.collect import collect_inputs
from ageline.datasets.storage.location import open_source_files
from ageline.schemas.params import load_params
from ageline.schemas.workspace import Workspace

PUBLIC_SOURCES = {
    kind: {"kind": kind, "path": str(synthetic_photos.REAL_DATA_DIRECTORY / file_name)}
    for kind, file_name in (("fgnet", "FGNET.zip"), ("utkface", "UTKFace.tar.gz"))
}


def measure_cold_build(title, root, sources, command_prefix=(), **settings):
    """Build `sources` in a new workspace at `root`, print the measurements, and return the photos per second."""
    root.mkdir(exist_ok=True)
    sources = {name: source | {"max_loss": 1} for name, source in sources.items()}
    (root / "params.yaml").write_text(json.dumps({"sources": sources} | settings))
    elapsed_s, peak_gb = measure_command(root, *command_prefix, "ageline", "build")
    photo_count = json.loads(Workspace(root).get_scores_path("dataset").read_text())["all"]["inputs"]
    rate = photo_count / elapsed_s
    print(
        f"{title}: {photo_count:,} photos in {elapsed_s:.0f} s, {rate:.1f} photos/s, peak memory {peak_gb:.2f} GB",
        flush=True,
    )
    return rate


def compare_with_baseline(title, root, sources, max_baseline_photos):
    """Time a build of `sources`, and the baseline on at most `max_baseline_photos` evenly spaced photos of them."""
    ageline_rate = measure_cold_build(title, root, sources)
    workspace = Workspace(root)
    file_slices = []
    for name, source in load_params(workspace.params_path).sources.items():
        listing = collect_inputs(name, source, open_source_files(source.path, workspace), workspace)
        file_slices += [record.blob for record in listing.photos]
    photo_paths = []
    for index, file_slice in enumerate(file_slices[:: len(file_slices) // max_baseline_photos + 1]):
        photo_paths.append(root / f"{index}.photo")
        photo_paths[-1].write_bytes(file_slice.read())
    baseline_rate = stock.measure_throughput(
        stock.write_photo_shard, fetch_pack_directory(), photo_paths, root, count_usable_cores()
    )
    print(
        f"{title}: baseline {baseline_rate:.1f} photos/s on a sample of {len(photo_paths):,}; "
        f"speed ratio {ageline_rate / baseline_rate:.2f}",
        flush=True,
    )


def create_synthetic_sources(root, create_photo, photo_count):
    return {"made": synthetic_photos.write_source(root / "photos", create_photo, photo_count)}


def benchmark_public_datasets(root):
    compare_with_baseline("FG-NET and UTKFace", root, PUBLIC_SOURCES, 1200)


def benchmark_large_photos(root):
    sources = create_synthetic_sources(root, synthetic_photos.create_12_megapixel_photo, 1000)
    compare_with_baseline("12 megapixels", root, sources, 200)


def benchmark_group_photos(root):
    sources = create_synthetic_sources(root, synthetic_photos.create_group_photo, 2000)
    compare_with_baseline("Groups of five", root, sources, 200)


def benchmark_small_photos(root):
    sources = create_synthetic_sources(root, synthetic_photos.create_small_png, 10_000)
    compare_with_baseline("128 px PNGs", root, sources, 800)


def benchmark_core_scaling(root):
    """Compare builds on one and on two cores. The CPU affinity applies to every process, including Prefect's server."""
    core_ids = sorted(os.sched_getaffinity(0))
    rates = {}
    for core_count, title in ((1, "One core"), (2, "Two cores")):
        command_prefix = ("taskset", "--cpu-list", ",".join(map(str, core_ids[:core_count])))
        rates[core_count] = measure_cold_build(title, root / str(core_count), PUBLIC_SOURCES, command_prefix)
    print(f"Two cores against one: speed ratio {rates[2] / rates[1]:.2f}", flush=True)


def benchmark_dataset_scaling(root):
    """Measure builds of 25,000 and 250,000 photos, and training and evaluation on the larger data set.

    Training runs for one epoch, on one early layer with as many features as the ten default layers. Neither setting
    reduces the peak memory.
    """
    transfers = {"one": {"source": {"gender": "male"}, "target": {"gender": "female"}}}
    short_training = {"epochs": 1, "layers": [[0.08, 6]]}
    settings = {
        "clean": {"remove_duplicates": False},
        "dldl": short_training | {"members": 1},
        "dcp": short_training | {"transfers": transfers, "repeats": 1, "trials": [1], "self_training_epochs": 1},
    }
    for photo_count in (25_000, 250_000):
        workspace_root = root / str(photo_count)
        sources = create_synthetic_sources(workspace_root, synthetic_photos.create_utkface_variant, photo_count)
        measure_cold_build("Scale", workspace_root, sources, **settings)
    for method, step in product(("dldl", "dcp"), ("train", "evaluate")):
        elapsed_s, peak_gb = measure_command(workspace_root, "ageline", step, method, include_mapped_files=False)
        print(
            f"Scale, {step} {method}: {elapsed_s:.0f} s, peak memory {peak_gb:.2f} GB excluding mapped files",
            flush=True,
        )


DEFAULT_BENCHMARKS = {
    "public": benchmark_public_datasets,
    "large": benchmark_large_photos,
    "groups": benchmark_group_photos,
    "small": benchmark_small_photos,
    "cores": benchmark_core_scaling,
}
BENCHMARKS = DEFAULT_BENCHMARKS | {"scale": benchmark_dataset_scaling}

if __name__ == "__main__":
    os.environ["AGELINE_FACE_MODELS"] = str(fetch_pack_directory())
    for run_benchmark in [BENCHMARKS[name] for name in sys.argv[1:] or DEFAULT_BENCHMARKS]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            run_benchmark(Path(temporary_directory))
