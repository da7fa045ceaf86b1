"""Times `ShardReader` against webdataset, and `predict` on one photo. Run it on an idle machine, after `dvc repro`.

python benchmarks/models.py
"""

import tempfile
import time

import numpy as np
import webdataset
from measure import REPOSITORY_ROOT, measure_command
from skimage import data, io
from torch.utils.data import BatchSampler, DataLoader
from torchvision.transforms import v2

from ageline.datasets.hardware import count_usable_cores
from ageline.datasets.shards.reader import EpochSampler, ShardReader
from ageline.datasets.shards.views import Viewer

DATASET_DIRECTORY = REPOSITORY_ROOT / "data/dataset"
BATCH_SIZE = 64


def iter_ageline_batches(size_px):
    reader = ShardReader(DATASET_DIRECTORY, splits=["train"])
    rng = np.random.default_rng(0)
    viewer = Viewer.whole(reader.index.crop, size_px)
    crops = reader.crops
    for rows in BatchSampler(EpochSampler(len(reader), seed=0), BATCH_SIZE, drop_last=False):
        yield viewer.augmented([crops[row] for row in rows], rng)


def iter_baseline_batches(size_px):
    """Yield batches with equivalent augmentations, which torchvision applies to PIL images in one worker per core."""
    augment_image = v2.Compose(
        [
            v2.Resize(size_px),
            v2.RandomAffine(7, (0.03, 0.03), (0.92, 1.08), interpolation=v2.InterpolationMode.BILINEAR),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(0.15, 0.2, 0.3),
            v2.RandomGrayscale(0.1),
            v2.PILToTensor(),
        ]
    )
    shard_paths = sorted(map(str, DATASET_DIRECTORY.glob("faces/*-train-*.tar")))
    decoded_samples = webdataset.WebDataset(shard_paths, shardshuffle=100).shuffle(1000).decode("pil")
    samples = decoded_samples.map(lambda sample: (augment_image(sample["jpg"]), sample["json"]["age_min"]))
    loader = DataLoader(samples, BATCH_SIZE, num_workers=count_usable_cores(), multiprocessing_context="fork")
    yield from (images for images, _ in loader)


def measure_throughput(batches):
    """Consume `batches`, and return the number of samples per second."""
    start_s = time.perf_counter()
    return sum(map(len, batches)) / (time.perf_counter() - start_s)


def main():
    for size_px in (224, 112):
        baseline_rate = measure_throughput(iter_baseline_batches(size_px))
        ageline_rate = measure_throughput(iter_ageline_batches(size_px))
        print(
            f"One epoch at {size_px} px: {ageline_rate:.0f} faces/s, baseline {baseline_rate:.0f} faces/s, "
            f"speed ratio {ageline_rate / baseline_rate:.2f}"
        )
    with tempfile.NamedTemporaryFile(suffix=".jpg") as photo_file:
        io.imsave(photo_file.name, data.astronaut())
        durations_s = [measure_command(REPOSITORY_ROOT, "ageline", "predict", photo_file.name)[0] for _ in range(5)]
    print(f"predict, one photo: {np.median(durations_s):.2f} s")


if __name__ == "__main__":
    main()
