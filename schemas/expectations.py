"""The manifest's Great Expectations suite. Importing this module takes seconds, so only validation imports it."""

from collections.abc import Iterator
from typing import Any, get_args

import great_expectations as gx
import great_expectations.expectations as gxe
import pandas as pd
import pyarrow as pa
from great_expectations.data_context.types.base import (
    DataContextConfig,
    InMemoryStoreBackendDefaults,
    ProgressBarsConfig,
)
from great_expectations.expectations.row_conditions import Column

from .record import ANNOTATED_SAMPLE_COLUMNS, MANIFEST_COLUMN_NAMES, MANIFEST_COLUMNS, AgeBasis

MAX_FAILURE_EXAMPLES = 5


def iter_expectations(fold_count: int) -> Iterator[Any]:
    """Yield every expectation of the manifest.

    Value checks pass on an empty table and skip nulls, so the row count and the nulls have their own expectations.
    """
    yield gxe.ExpectTableRowCountToBeBetween(min_value=1)
    yield gxe.ExpectTableColumnsToMatchOrderedList(column_list=[column.name for column in MANIFEST_COLUMNS])
    for column in MANIFEST_COLUMNS:
        if column.required:
            row_condition = None if column in ANNOTATED_SAMPLE_COLUMNS else Column("modality") != "summaries"
            yield gxe.ExpectColumnValuesToNotBeNull(column=column.name, row_condition=row_condition)
        if column.required_in:
            yield gxe.ExpectColumnValuesToNotBeNull(
                column=column.name, row_condition=Column("modality") == column.required_in
            )
        if column.values:
            yield gxe.ExpectColumnValuesToBeInSet(column=column.name, value_set=list(column.values))
        if column.pattern:
            yield gxe.ExpectColumnValuesToMatchRegex(column=column.name, regex=column.pattern)
        if column.min_value is not None or column.max_value is not None:
            max_value = fold_count - 1 if column.name == "fold" else column.max_value
            yield gxe.ExpectColumnValuesToBeBetween(column=column.name, min_value=column.min_value, max_value=max_value)
    yield gxe.ExpectColumnValuesToBeUnique(column="key")
    has_age = Column("age_basis").is_in(sorted(set(get_args(AgeBasis)) - {"range", "upload_date", "unknown"}))
    yield gxe.ExpectColumnValuesToNotBeNull(column="age", row_condition=has_age)
    yield gxe.ExpectColumnPairValuesAToBeGreaterThanB(column_A="age_max", column_B="age_min", or_equal=True)
    for larger_column, smaller_column in (("age", "age_min"), ("age_max", "age")):
        yield gxe.ExpectColumnPairValuesAToBeGreaterThanB(
            column_A=larger_column, column_B=smaller_column, or_equal=True, ignore_row_if="either_value_is_missing"
        )


def list_failed_expectations(table: pa.Table, fold_count: int) -> list[str]:
    """Return one message for each expectation that the manifest `table` fails, with the keys of a few failing rows."""
    # List columns stay in Arrow: a NumPy array in each cell would determine a large build's peak memory.
    manifest = table.select([name for name in table.column_names if name in MANIFEST_COLUMN_NAMES]).to_pandas(
        types_mapper=lambda arrow_type: pd.ArrowDtype(arrow_type) if pa.types.is_list(arrow_type) else None
    )
    config = DataContextConfig(
        store_backend_defaults=InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
        progress_bars=ProgressBarsConfig(globally=False),
        analytics_enabled=False,
    )
    context = gx.get_context(config, mode="ephemeral")
    asset = context.data_sources.add_pandas("ageline").add_dataframe_asset("manifest")
    batch = asset.add_batch_definition_whole_dataframe("all").get_batch({"dataframe": manifest})
    suite = gx.ExpectationSuite(name="manifest", expectations=list(iter_expectations(fold_count)))
    report = batch.validate(
        suite, result_format={"result_format": "SUMMARY", "partial_unexpected_count": MAX_FAILURE_EXAMPLES}
    )
    return [_format_failure_message(result, manifest) for result in report.results if not result.success]


def _format_failure_message(result: Any, manifest: pd.DataFrame) -> str:
    config = result.expectation_config
    columns = ", ".join(config.kwargs[name] for name in ("column", "column_A", "column_B") if name in config.kwargs)
    row_indices = result.result.get("partial_unexpected_index_list") or []
    keys = ", ".join(str(key) for key in manifest["key"].loc[row_indices]) if row_indices else ""
    detail = f" for {result.result['unexpected_count']} rows, such as {keys}" if keys else ""
    return f"{config.type}({columns}) fails{detail}"
