"""Read Excel's workbooks. A sheet is read as its CSV would be, with the values that Excel last computed."""

import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from zoo.data.sources.formats.grid import MAX_TITLE_ROWS, names_a_known_column, rows_of
from zoo.data.sources.rows import ReadOptions, Row
from zoo.utils.errors import InputError

MAX_UNPACKED_BYTES = 2**30


def read(path: Path, options: ReadOptions) -> Iterator[Row]:
    import openpyxl

    try:
        with path.open("rb") as stream:
            if sum(member.file_size for member in zipfile.ZipFile(stream).infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{path} unpacks to over {MAX_UNPACKED_BYTES:,} bytes. Save its sheet as CSV.")
            with warnings.catch_warnings(action="ignore"):  # openpyxl warns of unknown styles and extensions
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            with closing(book):
                for sheet in _sheet_with_the_records(book, path, options):
                    yield from rows_of(path, _lines(sheet), options, delimiter="")
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not a readable workbook ({error}). Save it as .xlsx or as CSV.") from error


def _sheet_with_the_records(book: Any, path: Path, options: ReadOptions) -> list[Any]:
    """Return the one sheet that is filled, or that names a known column. An empty workbook has none."""
    tops = {sheet: [cells for _, cells in islice(_lines(sheet), MAX_TITLE_ROWS)] for sheet in book.worksheets}
    filled = [sheet for sheet, top in tops.items() if top]
    sheets = [sheet for sheet in filled if any(names_a_known_column(cells, options) for cells in tops[sheet])] or filled
    if len(sheets) > 1:
        titles = ", ".join(sheet.title for sheet in sheets)
        raise InputError(f"{path} has records on several sheets: {titles}. Save each as a file of its own.")
    return sheets


def _lines(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # some programs state a wrong size, which would cut the sheet short
    width = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = ["" if value is None else str(value) for value in values]
        if any(map(str.strip, cells)):
            width = max(width, len(cells))  # a workbook leaves out the empty cells at the end of a row
            yield number, cells + [""] * (width - len(cells))
