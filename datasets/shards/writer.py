"""Assigns samples to shards, and writes and verifies each shard."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...schemas.build_settings import ShardSettings
from ...schemas.dataset_files import ShardMetadata
from ...schemas.errors import AgelineError
from ...schemas.record import Record
from ..file_io import FileSlice
from ..hashing import hash_bytes, hash_file, hash_json, hash_to_fraction
from .reader import iter_tar_members, write_tar_members


@dataclass
class ShardPlan:
    """The members of one shard, before it is written."""

    path: str
    source: str
    split: str
    members: list[tuple[str, FileSlice | bytes]]

    @classmethod
    def from_samples(cls, samples: Sequence[Record], files: dict[str, dict[str, FileSlice | bytes]]) -> ShardPlan:
        """Return the plan for `samples`, which share a shard. `files` has their members, by key and then by suffix."""
        members: list[tuple[str, FileSlice | bytes]] = []
        for sample in samples:
            record_json = json.dumps(sample.to_row(), sort_keys=True, allow_nan=False, separators=(",", ":"))
            sample_files = files[sample.key] | {"json": record_json.encode()}
            members += [(f"{sample.key}.{suffix}", data) for suffix, data in sample_files.items()]
        return cls(samples[0].shard, samples[0].source, samples[0].split, members)

    @cached_property
    def checksums(self) -> list[tuple[str, str]]:
        """The name and SHA-256 of each member."""
        return [(name, data.sha256 if isinstance(data, FileSlice) else hash_bytes(data)) for name, data in self.members]

    def matches_shard(self, shard: ShardMetadata | None, dataset_directory: Path) -> bool:
        """Return whether the published `shard` has exactly these members, and is intact on disk."""
        path = dataset_directory / self.path
        return bool(
            shard and shard.content == hash_json(self.checksums) and path.is_file() and hash_file(path) == shard.sha256
        )

    def write(self, output_directory: Path) -> ShardMetadata:
        """Write the shard, verify it by reading it back, and return its index entry."""
        path = output_directory / self.path
        write_tar_members(
            path, ((name, data.read() if isinstance(data, FileSlice) else data) for name, data in self.members)
        )
        tar_bytes = path.read_bytes()
        if [(name, hash_bytes(data)) for name, _, data in iter_tar_members(tar_bytes)] != self.checksums:
            raise AgelineError(f"The members read back from {path} differ from those written. Check the disk.")
        return ShardMetadata.model_validate(
            {
                "path": self.path,
                "source": self.source,
                "split": self.split,
                "samples": len({name.split(".")[0] for name, _ in self.members}),
                "bytes": len(tar_bytes),
                "sha256": hash_bytes(tar_bytes),
                "content": hash_json(self.checksums),
            }
        )


def assign_shards(samples: Sequence[Record], settings: ShardSettings) -> dict[str, list[Record]]:
    """Set each sample's `shard`, and return the samples by shard path.

    A hash of the key selects the shard, and keys are hashes too. So shards are shuffled whatever the source's order,
    and a new sample changes one shard, unless it doubles the shard count of its source and split.
    """
    samples_by_prefix: dict[str, list[Record]] = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: sample.key):
        samples_by_prefix[f"{sample.modality}/{sample.source}-{sample.split}"].append(sample)
    samples_by_path: dict[str, list[Record]] = {}
    for prefix, prefix_samples in sorted(samples_by_prefix.items()):
        target_sample_count = settings.samples if prefix_samples[0].modality == "faces" else settings.clips
        bucket_count = 2 ** max(0, math.ceil(math.log2(len(prefix_samples) / target_sample_count)))
        buckets: dict[int, list[Record]] = defaultdict(list)
        for sample in prefix_samples:
            buckets[int(hash_to_fraction("shard", sample.key) * bucket_count)].append(sample)
        # Shard indices skip empty buckets, so that a brace pattern such as {000000..000031} has no missing file.
        for shard_index, bucket_index in enumerate(sorted(buckets)):
            path = f"{prefix}-{shard_index:06d}.tar"
            samples_by_path[path] = buckets[bucket_index]
            for sample in buckets[bucket_index]:
                sample.shard = path
    return samples_by_path


def write_shards(plans: list[ShardPlan], output_directory: Path) -> list[ShardMetadata]:
    return [plan.write(output_directory) for plan in plans]
