import numpy as np
import pytest

from ageline.datasets.cleaning import similarity_search
from ageline.datasets.cleaning.similarity_search import find_similar_pairs
from ageline.datasets.cleaning.splits import MIN_LINK_COSINE, assign_split, find_cross_group_lookalikes, group_faces
from ageline.schemas.build_settings import SplitSettings


def l2_normalize(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def create_similarity_chain(rng, length, cosine):
    """Return `length` embeddings, each at about `cosine` to the previous one. Similarity decays along the chain."""
    embeddings = [l2_normalize(rng.normal(size=512))]
    for _ in range(length - 1):
        embeddings.append(
            l2_normalize(cosine * embeddings[-1] + np.sqrt(1 - cosine**2) * l2_normalize(rng.normal(size=512)))
        )
    return np.stack(embeddings)


@pytest.mark.parametrize("seed", range(3))
def test_exact_search_returns_all_pairs_above_threshold(seed, monkeypatch):
    monkeypatch.setattr(similarity_search, "SEARCH_BLOCK_ROWS", 37)
    embeddings = l2_normalize(np.random.default_rng(seed).normal(size=(150, 6)))
    expected = set(zip(*np.nonzero(np.triu(embeddings @ embeddings.T > 0.6, 1)), strict=True))
    assert {(first, second) for first, second, _ in find_similar_pairs(embeddings, 0.6).iter_pairs()} == expected


@pytest.mark.parametrize("seed", range(3))
def test_clusters_are_disjoint_and_preserve_pair_order(seed):
    pairs = find_similar_pairs(l2_normalize(np.random.default_rng(seed).normal(size=(150, 6))), 0.88)
    clusters = [list(cluster.iter_pairs()) for cluster in pairs.list_connected_components()]
    rows_by_cluster = [{row for first, second, _ in cluster for row in (first, second)} for cluster in clusters]
    assert len(clusters) > 5 and sum(map(len, rows_by_cluster)) == len(set().union(*rows_by_cluster))
    assert sum(map(len, clusters)) == len(pairs.first)
    for cluster, cluster_rows in zip(clusters, rows_by_cluster, strict=True):
        assert cluster == [pair for pair in pairs.iter_pairs() if pair[0] in cluster_rows]


def test_approximate_search_has_high_recall_and_no_false_pairs():
    rng = np.random.default_rng(0)
    embeddings = np.concatenate([create_similarity_chain(rng, 2, 0.72)[:, :128] for _ in range(2000)])
    embeddings = l2_normalize(embeddings).astype(np.float16)
    exact_pairs, approximate_pairs = (
        list(find_similar_pairs(embeddings, 0.6, max_exact_rows).iter_pairs())
        for max_exact_rows in (len(embeddings), 0)
    )
    assert approximate_pairs == [pair for pair in exact_pairs if pair in set(approximate_pairs)]
    assert len(approximate_pairs) > 0.97 * len(exact_pairs) > 1800


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("cosine", "max_group_size"), [(0.5, 32), (0.64, 64), (0.8, 256)])
def test_similarity_chain_causes_no_giant_group_or_leak(seed, cosine, max_group_size):
    embeddings = create_similarity_chain(np.random.default_rng(seed), 600, cosine)
    pairs = find_similar_pairs(embeddings, MIN_LINK_COSINE)
    groups = group_faces(embeddings, [], {}, pairs, {})
    lookalikes = find_cross_group_lookalikes(groups, pairs, ())
    assert max(map(len, groups.subsets())) <= max_group_size
    assert all(
        groups.connected(first, second) or first in lookalikes or second in lookalikes
        for first, second, _ in pairs.filter_above_cosine(0.7).iter_pairs()
    )
    assert len(lookalikes) < 20


def test_many_photos_of_one_person_form_one_group():
    rng = np.random.default_rng(0)
    embeddings = l2_normalize(1.5 * l2_normalize(rng.normal(size=512)) + l2_normalize(rng.normal(size=(300, 512))))
    assert len(group_faces(embeddings, [], {}, find_similar_pairs(embeddings, MIN_LINK_COSINE), {}).subsets()) == 1


def test_distinct_person_labels_override_only_weak_similarity():
    for cosine, expected_group_count in ((0.62, 2), (0.8, 1)):
        embeddings = create_similarity_chain(np.random.default_rng(0), 2, cosine)
        groups = group_faces(
            embeddings, [(0, "a"), (1, "b")], {0: {"s"}, 1: {"s"}}, find_similar_pairs(embeddings, MIN_LINK_COSINE), {}
        )
        assert len(groups.subsets()) == expected_group_count


def test_split_and_fold_sizes_match_settings():
    splits, folds = zip(
        *(assign_split(str(group), SplitSettings(val=0.1, test=0.2)) for group in range(5000)), strict=True
    )
    assert [splits.count(split) / 5000 for split in ("train", "val", "test")] == pytest.approx(
        [0.7, 0.1, 0.2], abs=0.02
    )
    assert np.bincount(folds) / 5000 == pytest.approx([0.2] * 5, abs=0.02)
