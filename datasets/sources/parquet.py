"""The kind `parquet`: Parquet files that embed each photo in its row, as the Hugging Face Hub stores them."""

from ...schemas.sources import Source
from ..storage.archive import NestedArchiveFiles, open_file_slice
from ..storage.base import SourceFiles
from ..storage.parquet import LABEL_TABLE_NAME, MEMBER_NAME_COLUMN, find_image_column
from .table import MAX_CANDIDATE_TABLES, Table


class ParquetKind(Table):
    """Reads each Parquet file as an archive, so a photo's origin is like `train-00000.parquet/a.jpg`."""

    defaults = {"columns": {"file": MEMBER_NAME_COLUMN}}

    def __init__(self, source: Source, files: SourceFiles) -> None:
        self._parquet_files = files
        super().__init__(source, NestedArchiveFiles(files, suffixes=(".parquet",)))
        self.files.entry_file = None
        self.source = self.source.copy_with(labels=f"{source.labels or '*.parquet'}/{LABEL_TABLE_NAME}")

    def fits(self) -> bool:
        names = [name for name in self._parquet_files.names() if name.lower().endswith(".parquet")]
        file_slices = filter(None, map(self._parquet_files.blob, names[:MAX_CANDIDATE_TABLES]))
        return any(file_slice.size and find_image_column(open_file_slice(file_slice)) for file_slice in file_slices)

    @property
    def has_table_pattern(self) -> bool:
        return True

    def uses_source_relative_origins(self) -> bool:
        return True

    def explain_layout(self) -> list[str]:
        return [line.replace(f"/{LABEL_TABLE_NAME}", "") for line in super().explain_layout()]
