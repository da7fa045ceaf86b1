"""The shard format, and map-style data sets that read it.

A shard is an uncompressed tar in which each sample's members are consecutive, with `<key>.json` last. Readers access
members by byte offset, so an epoch has every sample exactly once, fully shuffled, for any number of workers.
"""

import copy
import io
import json
import tarfile
from collections.abc import Collection, Iterable, Iterator
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from ...schemas.dataset_files import ShardMetadata, concatenate_record_tables, create_record_table, load_index
from ...schemas.errors import AgelineError
from ...schemas.record import Modality
from ..faces.crop import decode_crop
from ..file_io import FileSlice
from ..hashing import hash_bytes


class BaseShardReader:
    """A map-style data set over the shards of one modality. Pass it to a `DataLoader`, with an `EpochSampler`.

    A row is the index of a sample in `records` and `files`.
    """

    modality: ClassVar[Modality]

    def __init__(
        self, dataset: Path | str, splits: Collection[str] | None = None, sources: Collection[str] | None = None
    ) -> None:
        """Open the shards of `splits` and `sources` in the directory `dataset`. None selects all of them.

        Raise `AgelineError` if the index or a selected shard is missing, or if a shard's checksum does not match.
        """
        dataset = Path(dataset)
        self.index = load_index(dataset, self.modality)
        """The modality's `index.json`, with the crop settings as `crop`."""
        self.files: list[dict[str, FileSlice]] = []
        """Each sample's members other than `<key>.json`, by suffix."""
        tables = []
        for shard in self.index.shards:
            if (splits is None or shard.split in splits) and (sources is None or shard.source in sources):
                tables.append(self._load_shard(dataset, shard))
        self.records: pa.Table = concatenate_record_tables(tables)
        """The manifest rows of the samples."""

    def __len__(self) -> int:
        """Return the number of samples."""
        return len(self.files)

    def select_rows(self, mask: np.ndarray) -> Self:
        """Return a reader of the samples for which the boolean array `mask` is true."""
        subset = copy.copy(self)
        subset.records = self.records.filter(pa.array(mask, pa.bool_()))
        subset.files = list(compress(self.files, mask))
        return subset

    def get_benchmark_mask(self) -> np.ndarray:
        """Return a mask of the samples that this reader's method scores by a benchmark's protocol, in any split."""
        return np.zeros(len(self), bool)

    def list_frames(self, row: int) -> list[FileSlice]:
        """Return the JPEG frames of the video at `row`, in temporal order."""
        return [member for suffix, member in self.files[row].items() if suffix[0].isdigit()]

    def _load_shard(self, dataset_directory: Path, shard: ShardMetadata) -> pa.Table:
        records = []
        for record, files in read_stored_samples(dataset_directory, shard):
            if self._is_included(record, files):
                records.append(record)
                self.files.append(files)
        return create_record_table(records)

    def _is_included(self, record: dict[str, Any], files: dict[str, FileSlice]) -> bool:
        return True

    def _get_label_fields(self, row: int) -> dict[str, Any]:
        """Return the fields that PyTorch can collate. `row` is the index of the other fields in `records`."""
        return {"row": row} | {name: self.records[name][row].as_py() for name in ("key", "age_min", "age_max")}


class ShardReader(BaseShardReader):
    """A map-style data set of aligned face photos."""

    modality = "faces"

    @property
    def crops(self) -> list[FileSlice]:
        """Each sample's encoded JPEG crop, in row order, as `Viewer.augmented` takes them."""
        return [files["jpg"] for files in self.files]

    def __getitem__(self, row: int) -> dict[str, Any]:
        """Return the sample's `image`, an RGB array of type uint8, with its `row`, `key`, `age_min` and `age_max`."""
        return {"image": decode_crop(self.files[row]["jpg"].read())} | self._get_label_fields(row)


class AgeLabeledReader(ShardReader):
    """A `ShardReader` that omits the photos whose `age_basis` is `unknown`."""

    def _is_included(self, record: dict[str, Any], files: dict[str, FileSlice]) -> bool:
        return record["age_basis"] != "unknown"


class ClipReader(BaseShardReader):
    """A map-style data set of aligned face clips."""

    modality = "clips"

    def __getitem__(self, row: int) -> dict[str, Any]:
        """Return the clip's RGB `frames`, with its `row`, `key`, `age_min` and `age_max`.

        The arrays `times_s`, `transforms` and `landmarks_xy` have one entry for each frame.
        """
        timeline = json.loads(self.files[row]["frames.json"].read())
        timeline_arrays = {name: np.array(values) for name, values in timeline.items()}
        frames = np.stack([decode_crop(frame.read()) for frame in self.list_frames(row)])
        return {"frames": frames} | timeline_arrays | self._get_label_fields(row)


class EpochSampler:
    """A `DataLoader` sampler that yields each row once per epoch, in an order that depends only on seed and epoch."""

    def __init__(self, rows: int, seed: int, epoch: int = 0, rank: int = 0, ranks: int = 1) -> None:
        """Create a sampler for a data set of `rows` samples. To resume training, pass the next `epoch`.

        For distributed training, `rank` is the index of this process among `ranks`. Every rank gets the same number
        of rows, so each epoch omits up to `ranks - 1` rows: evaluate on a single rank.
        """
        self._row_count = rows
        self._seed = seed
        self.epoch = epoch
        """The epoch that the next iteration yields."""
        self._rank = rank
        self._rank_count = ranks

    def __len__(self) -> int:
        """Return the number of rows that this rank gets in each epoch."""
        return self._row_count // self._rank_count

    def __iter__(self) -> Iterator[int]:
        """Yield this rank's rows for the current epoch, and increment `epoch`."""
        # This is a generator, so an iterator that DataLoader creates but never starts does not consume an epoch.
        order = np.random.default_rng([self._seed, self.epoch]).permutation(self._row_count)
        self.epoch += 1
        yield from order[self._rank :: self._rank_count][: len(self)].tolist()


def write_tar_members(path: Path, members: Iterable[tuple[str, bytes]]) -> None:
    """Write a tar of `(name, content)` members. It is reproducible: `TarInfo` defaults to no timestamp or owner."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))


def read_shard(dataset_directory: Path, shard: ShardMetadata) -> bytes:
    """Return the bytes of `shard`, or raise `AgelineError` if they do not match its checksum."""
    path = dataset_directory / shard.path
    data = path.read_bytes() if path.is_file() else b""
    if hash_bytes(data) != shard.sha256:
        raise AgelineError(f"{path} is missing or damaged. Run `dvc checkout`, or `ageline build`.")
    return data


def iter_tar_members(tar_bytes: bytes) -> Iterator[tuple[str, int, bytes]]:
    """Yield the name, byte offset and content of each member."""
    with tarfile.open(fileobj=io.BytesIO(tar_bytes), mode="r:") as tar:
        for header in tar:
            yield header.name, header.offset_data, tar_bytes[header.offset_data : header.offset_data + header.size]


def read_stored_samples(
    dataset_directory: Path, shard: ShardMetadata
) -> Iterator[tuple[dict[str, Any], dict[str, FileSlice]]]:
    """Yield each sample's record, and the locations of its other members by suffix."""
    files = {}
    shard_path = str(dataset_directory / shard.path)
    for name, offset, content in iter_tar_members(read_shard(dataset_directory, shard)):
        suffix = name.partition(".")[2]
        if suffix == "json":
            yield json.loads(content), files
            files = {}
        else:
            files[suffix] = FileSlice(shard_path, offset, len(content), hash_bytes(content))
