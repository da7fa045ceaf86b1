"""Measures the time of the search for similar faces, and its recall relative to an exhaustive search.

python benchmarks/similarity_search.py [COUNT ...]     (default: 250000 2000000; run it after `dvc repro`)

The real embeddings, from the repository's crop cache, are mixed with synthetic ones of the same mean and covariance.
Recall is measured on the pairs of real embeddings.
"""

import sys
import time

import numpy as np
from measure import REPOSITORY_ROOT

from ageline.datasets.cache import PackedCache
from ageline.datasets.cleaning.similarity_search import SEARCH_BLOCK_ROWS, find_similar_pairs
from ageline.datasets.cleaning.splits import MIN_LINK_COSINE, SAME_PERSON_COSINE
from ageline.datasets.faces.aligner import AlignedFace, decode_face


def load_cached_faces():
    """Return the faces in the crop cache directory that has the most files."""
    cache_directory = max(REPOSITORY_ROOT.glob(".cache/crops/*"), key=lambda directory: len(list(directory.iterdir())))
    cache = PackedCache(cache_directory, decode_face)
    cache.refresh()
    return [face for face in cache.outcomes.values() if isinstance(face, AlignedFace)]


def add_synthetic_embeddings(real_embeddings, row_count):
    """Return `row_count` embeddings, and the ascending indices of `real_embeddings` among them."""
    rng = np.random.default_rng(0)
    mean = real_embeddings.mean(axis=0, dtype=np.float32)
    eigenvalues, eigenvectors = np.linalg.eigh(np.cov(real_embeddings.T))
    covariance_factor = (eigenvectors * np.sqrt(eigenvalues.clip(0))).T.astype(np.float32)
    embeddings = np.empty((row_count, real_embeddings.shape[1]), np.float16)
    for start_row in range(0, row_count, SEARCH_BLOCK_ROWS):
        rows = slice(start_row, start_row + SEARCH_BLOCK_ROWS)
        samples = mean + rng.standard_normal(embeddings[rows].shape, np.float32) @ covariance_factor
        embeddings[rows] = samples / np.linalg.norm(samples, axis=1, keepdims=True)
    real_indices = np.sort(rng.choice(row_count, len(real_embeddings), replace=False))
    embeddings[real_indices] = real_embeddings
    return embeddings, real_indices


def main(row_counts):
    real_embeddings = np.unique([face.embedding for face in load_cached_faces()], axis=0)
    start_s = time.perf_counter()
    exact_pairs = find_similar_pairs(real_embeddings, MIN_LINK_COSINE, max_exact_rows=len(real_embeddings))
    exact_s = time.perf_counter() - start_s
    for row_count in row_counts:
        embeddings, real_indices = add_synthetic_embeddings(real_embeddings, row_count)
        start_s = time.perf_counter()
        pairs = find_similar_pairs(embeddings, MIN_LINK_COSINE)
        elapsed_s = time.perf_counter() - start_s
        expected_pair_ids = real_indices[exact_pairs.first] * row_count + real_indices[exact_pairs.second]
        is_recalled = np.isin(expected_pair_ids, pairs.first * row_count + pairs.second)
        speedup = exact_s * (row_count / len(real_embeddings)) ** 2 / elapsed_s
        print(
            f"{row_count:,} faces: {elapsed_s:.0f} s, {speedup:.1f} times as fast as an extrapolated exhaustive search"
        )
        for min_cosine in (MIN_LINK_COSINE, SAME_PERSON_COSINE, 0.8):
            recall_mask = is_recalled[exact_pairs.cosine > min_cosine]
            print(
                f"  Recall above cosine {min_cosine}: {recall_mask.sum():,} of {len(recall_mask):,} pairs, "
                f"{recall_mask.mean():.2%}",
                flush=True,
            )


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [250_000, 2_000_000])
