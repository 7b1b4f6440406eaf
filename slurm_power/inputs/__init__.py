"""CSV files as people and spreadsheets save them."""

from slurm_power.inputs.headings import MAX_TITLE_ROWS, SEPARATORS, Headings, find_headings, name_columns
from slurm_power.inputs.sheet import QUANTITY, Sheet, parse_sheet, read_sheet, readings_of
from slurm_power.inputs.text import WORKBOOKS, Column, Row, SheetError, tidy, wide_encoding

__all__ = [
    "MAX_TITLE_ROWS",
    "QUANTITY",
    "SEPARATORS",
    "WORKBOOKS",
    "Column",
    "Headings",
    "Row",
    "Sheet",
    "SheetError",
    "find_headings",
    "name_columns",
    "parse_sheet",
    "read_sheet",
    "readings_of",
    "tidy",
    "wide_encoding",
]
