"""Opens the shards for a method whose setting `sources` restricts what it trains on."""

from collections.abc import Collection
from pathlib import Path

import pyarrow as pa

from ..datasets.shards.reader import BaseShardReader
from .splits import SPLIT_RULE_COLUMNS, exclude_groups, select_scored_rows


def open_evaluation_shards[R: BaseShardReader](
    reader_class: type[R], dataset_directory: Path, training_sources: Collection[str] | None, min_groups: int
) -> R:
    """Return all samples of `training_sources`, and the other sources' scored samples as fixed test splits.

    Another source keeps its test set, without the groups that the saved model has been trained or validated on.
    """
    reader = reader_class(dataset_directory)
    if training_sources is None:
        return reader
    records = reader.records.select(SPLIT_RULE_COLUMNS).to_pandas()
    is_training_source = records["source"].isin(training_sources).to_numpy()
    is_unseen = exclude_groups(records, is_training_source & (records["split"] != "test").to_numpy())
    is_test = ~is_training_source & is_unseen & select_scored_rows(records, min_groups)
    for name, value in (("split", "test"), ("split_basis", "fixed")):
        column = pa.array(records[name].mask(is_test, value), pa.string())
        reader.records = reader.records.set_column(reader.records.column_names.index(name), name, column)
    return reader.select_rows(is_training_source | is_test | reader.get_benchmark_mask())
