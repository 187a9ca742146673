"""results.csv and the index page, kept current while pairs finish."""

import warnings
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from lipreg.cohorts.store import Outcome
from lipreg.cohorts.table import FUNCTION, INDEX, RESULTS, Pair
from lipreg.io.atomic import staged_file
from lipreg.io.paths import first_free
from lipreg.io.tables import write_table
from lipreg.registration.summary import scalars
from lipreg.report.cohort import index_page

# Each rewrite is followed by a pause this many times as long, whatever the number of rows.
_PAUSE = 30


class Listing:
    def __init__(self, folder: Path, pairs: list[Pair]) -> None:
        self.rows: dict[str, dict[str, Any]] = {
            pair.id: {"id": pair.id, "status": "pending", "reason": "", **pair.kept}
            for pair in pairs
        }
        self.causes: dict[str, str] = {}  # the reasons with their paths, for the terminal
        self._folder = folder
        self._reports: set[str] = set()
        self._changed, self._due = True, 0.0

    def add(self, name: str, outcome: Outcome) -> None:
        self.rows[name] |= scalars(outcome.summary)
        if "report.html" in outcome.record["files"]:
            self._reports.add(name)
        self._changed = True

    def refresh(self) -> None:
        if self._changed and monotonic() >= self._due:
            self.write()

    def write(self, *, is_last: bool = False) -> None:
        """On Windows, a table that a spreadsheet holds open cannot be replaced until later."""
        began = monotonic()
        rows = list(self.rows.values())
        self._changed = False
        try:
            write_table(self._folder / RESULTS, rows)
        except PermissionError:
            self._changed = True
            if is_last:
                set_beside(self._folder / RESULTS, rows)
        has_function = (self._folder / FUNCTION[0]).exists()
        with suppress(PermissionError), staged_file(self._folder / INDEX) as staged:
            staged.write_text(index_page(rows, self._reports, has_function), encoding="utf-8")
        self._due = monotonic() + _PAUSE * (monotonic() - began)


def set_beside(path: Path, rows: list[dict[str, Any]]) -> None:
    """Write a table that is held open under a free name."""
    other = first_free(lambda number: path.with_stem(f"{path.stem}-{number}"), 2)
    write_table(other, rows)
    warnings.warn(f"{path} is open in another program, so the new table is {other}", stacklevel=2)
