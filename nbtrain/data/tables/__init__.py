"""Any source as a table, and what its columns hold."""

from nbtrain.data.tables.reader import TableReader, format_of, read_head, read_table
from nbtrain.data.tables.table import Table

__all__ = ["Table", "TableReader", "format_of", "read_head", "read_table"]
