"""Finds the pairs of embeddings above a cosine threshold, by exact or approximate nearest-neighbor search."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

SEARCH_BLOCK_ROWS = 2048
# Up to this many rows, comparing all pairs is faster than building an index.
MAX_EXACT_SEARCH_ROWS = 50_000
# Without a limit per row, the pair count of near-identical frames would grow quadratically.
MAX_NEIGHBORS = 32
IVF_PROBE_COUNT = 24
IVF_TRAINING_ROWS_PER_LIST = 40
# The index quantizes each two dimensions to four bits, so its threshold is lowered and candidates are rescored exactly.
IVF_COSINE_TOLERANCE = 0.13
COSINE_ROUNDING_ERROR = 1e-3

CandidatePairBatches = Iterator[tuple[np.ndarray, np.ndarray]]


class SimilarPairs(NamedTuple):
    """Pairs of row indices with `first < second`, in descending order of `cosine`."""

    first: np.ndarray
    second: np.ndarray
    cosine: np.ndarray

    def filter_above_cosine(self, min_cosine: float) -> SimilarPairs:
        return self.select_pairs(self.cosine > min_cosine)

    def select_pairs(self, selector: np.ndarray) -> SimilarPairs:
        """Return the pairs at `selector`, which is a mask or an index array."""
        return SimilarPairs(*(values[selector] for values in self))

    def get_saturated_rows(self) -> np.ndarray:
        """Return the rows with at least MAX_NEIGHBORS pairs, for which further pairs may be missing."""
        return np.flatnonzero(np.bincount(np.concatenate([self.first, self.second])) >= MAX_NEIGHBORS)

    def list_connected_components(self) -> list[SimilarPairs]:
        """Partition the pairs so that no two parts share a row. The order within each part is preserved."""
        if not len(self.first):
            return []
        adjacency = coo_array((self.cosine, (self.first, self.second)), shape=(self.second.max() + 1,) * 2)
        component_ids = connected_components(adjacency, directed=False)[1][self.first]
        order = np.argsort(component_ids, kind="stable")
        boundaries = np.flatnonzero(np.diff(component_ids[order])) + 1
        return [self.select_pairs(indices) for indices in np.split(order, boundaries)]

    def iter_pairs(self) -> zip[tuple[int, int, float]]:
        return zip(self.first.tolist(), self.second.tolist(), self.cosine.tolist(), strict=True)


def find_similar_pairs(embeddings: np.ndarray, min_cosine: float, max_exact_rows: int | None = None) -> SimilarPairs:
    """Return the pairs of rows whose cosine exceeds `min_cosine`.

    For a row with more than MAX_NEIGHBORS such pairs, return at least its MAX_NEIGHBORS closest earlier rows.
    """
    search_pairs = _search_exact if uses_exact_search(len(embeddings), max_exact_rows) else _search_approximate
    return _score_candidate_pairs(embeddings, search_pairs(embeddings, min_cosine), min_cosine)


def uses_exact_search(row_count: int, max_exact_rows: int | None = None) -> bool:
    return row_count <= (MAX_EXACT_SEARCH_ROWS if max_exact_rows is None else max_exact_rows)


def find_closest_outside_group(
    embeddings: np.ndarray, group_ids: np.ndarray, query_rows: np.ndarray, min_cosine: float
) -> SimilarPairs:
    """Pair each of `query_rows` with its closest row in another group, if their cosine exceeds `min_cosine`.

    The search is exact. Rows with a negative group id are ignored.
    """
    rows = np.flatnonzero(group_ids >= 0)
    rows = rows[np.argsort(group_ids[rows], kind="stable")]
    queries = rows[np.isin(rows, query_rows)]

    def iter_candidate_pairs() -> CandidatePairBatches:
        if not len(queries):
            return
        for query_block in np.split(queries, range(SEARCH_BLOCK_ROWS, len(queries), SEARCH_BLOCK_ROWS)):
            query_embeddings = embeddings[query_block].astype(np.float32)
            best_cosines = np.full(len(query_block), min_cosine - COSINE_ROUNDING_ERROR)
            best_rows = np.full(len(query_block), -1)
            for block in np.split(rows, range(SEARCH_BLOCK_ROWS, len(rows), SEARCH_BLOCK_ROWS)):
                if len({*group_ids[query_block[[0, -1]]], *group_ids[block[[0, -1]]]}) == 1:
                    continue  # Both blocks lie within one large group.
                cosines = query_embeddings @ embeddings[block].astype(np.float32).T
                indices = np.flatnonzero(cosines.max(axis=1) > best_cosines)
                cosines = np.where(group_ids[query_block[indices], None] == group_ids[block], -1, cosines[indices])
                is_closer = cosines.max(axis=1) > best_cosines[indices]
                best_cosines[indices[is_closer]] = cosines.max(axis=1)[is_closer]
                best_rows[indices[is_closer]] = block[cosines.argmax(axis=1)[is_closer]]
            first, second = np.sort([query_block, best_rows], axis=0)[:, best_rows >= 0]
            yield first, second

    return _score_candidate_pairs(embeddings, iter_candidate_pairs(), min_cosine)


def merge_pairs(*batches: SimilarPairs) -> SimilarPairs:
    """Return the distinct pairs of `batches`, in descending order of cosine."""
    pairs = SimilarPairs(*map(np.concatenate, zip(*batches, strict=True)))
    pairs = pairs.select_pairs(np.unique(pairs.first * 2**32 + pairs.second, return_index=True)[1])
    return pairs.select_pairs(np.argsort(-pairs.cosine, kind="stable"))


def _score_candidate_pairs(embeddings: np.ndarray, candidates: CandidatePairBatches, min_cosine: float) -> SimilarPairs:
    batches = [SimilarPairs(np.empty(0, int), np.empty(0, int), np.empty(0))]
    for first, second in candidates:
        for start in range(0, len(first), SEARCH_BLOCK_ROWS):
            chunk = slice(start, start + SEARCH_BLOCK_ROWS)
            # A matrix product's rounding depends on its shape and thread count. These sums depend only on the two rows.
            cosines = (embeddings[first[chunk]].astype(float) * embeddings[second[chunk]]).sum(axis=1)
            batches.append(SimilarPairs(first[chunk], second[chunk], cosines).filter_above_cosine(min_cosine))
    return merge_pairs(*batches)


def _search_exact(embeddings: np.ndarray, min_cosine: float) -> CandidatePairBatches:
    """Yield candidate pairs from the lower triangle of the cosine matrix, one block of rows at a time."""
    embeddings = embeddings.astype(np.float32)
    for row_offset, row_block in _iter_embedding_blocks(embeddings):
        batches = []
        thresholds = np.full((len(row_block), 1), min_cosine - COSINE_ROUNDING_ERROR, np.float32)
        for column_offset, column_block in _iter_embedding_blocks(embeddings[: row_offset + len(row_block)]):
            cosines = row_block @ column_block.T
            if column_offset == row_offset:
                cosines[np.triu_indices(len(row_block))] = -1
            is_close = cosines > thresholds
            if np.count_nonzero(is_close) > MAX_NEIGHBORS * len(row_block):
                rank = min(MAX_NEIGHBORS + 1, len(column_block))
                thresholds = np.maximum(thresholds, np.partition(cosines, -rank, axis=1)[:, [-rank]])
                is_close &= cosines >= thresholds
            second, first = np.divmod(np.flatnonzero(is_close), len(column_block))
            block_pairs = SimilarPairs(first + column_offset, second + row_offset, cosines[second, first])
            batches.append(_keep_closest_pairs(block_pairs))
        yield _keep_closest_pairs(SimilarPairs(*map(np.concatenate, zip(*batches, strict=True))))[:2]


def _keep_closest_pairs(pairs: SimilarPairs) -> SimilarPairs:
    """Return the MAX_NEIGHBORS closest pairs of each `second` row."""
    pairs = pairs.select_pairs(np.lexsort((-pairs.cosine, pairs.second)))
    return pairs.select_pairs(np.arange(len(pairs.second)) - pairs.second.searchsorted(pairs.second) < MAX_NEIGHBORS)


def _search_approximate(embeddings: np.ndarray, min_cosine: float) -> CandidatePairBatches:
    """Yield candidate pairs from a Faiss IVF index. Every row is queried, so either row of a pair can find it."""
    import faiss

    row_count, dimension_count = embeddings.shape
    list_count = 2 * math.isqrt(row_count)
    index_spec = f"IVF{list_count},PQ{dimension_count // 2}x4fs"
    index = faiss.index_factory(dimension_count, index_spec, faiss.METRIC_INNER_PRODUCT)
    ivf_index = faiss.extract_index_ivf(index)
    ivf_index.nprobe = IVF_PROBE_COUNT
    ivf_index.cp.min_points_per_centroid = 1
    training_rows = np.random.default_rng(0).permutation(row_count)[: IVF_TRAINING_ROWS_PER_LIST * list_count]
    index.train(embeddings[training_rows].astype(np.float32))
    for _, block in _iter_embedding_blocks(embeddings):
        index.add(block)
    for offset, block in _iter_embedding_blocks(embeddings):
        cosines, neighbor_rows = index.search(block, MAX_NEIGHBORS + 1)
        is_close = (cosines > min_cosine - IVF_COSINE_TOLERANCE) & (neighbor_rows >= 0)
        query_rows = offset + np.nonzero(is_close)[0]
        neighbor_rows = neighbor_rows[is_close]
        first, second = np.sort([query_rows, neighbor_rows], axis=0)[:, query_rows != neighbor_rows]
        yield first, second


def _iter_embedding_blocks(embeddings: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for offset in range(0, len(embeddings), SEARCH_BLOCK_ROWS):
        yield offset, embeddings[offset : offset + SEARCH_BLOCK_ROWS].astype(np.float32, copy=False)
