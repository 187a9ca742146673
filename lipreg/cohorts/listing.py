"""results.csv and the index page, kept current while pairs finish."""

from pathlib import Path
from time import monotonic
from typing import Any

from lipreg.cohorts.store import Outcome
from lipreg.cohorts.table import INDEX, RESULTS
from lipreg.io.atomic import staged_file
from lipreg.io.tables import write_table
from lipreg.registration.summary import scalars
from lipreg.report.cohort import index_page

# Each rewrite is followed by a pause this many times as long, whatever the number of rows.
_PAUSE = 30


class Listing:
    def __init__(self, folder: Path, ids: list[str]) -> None:
        self.rows: dict[str, dict[str, Any]] = {
            name: {"id": name, "status": "pending", "reason": ""} for name in ids
        }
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

    def write(self) -> None:
        began = monotonic()
        rows = list(self.rows.values())
        write_table(self._folder / RESULTS, rows)
        with staged_file(self._folder / INDEX) as staged:
            staged.write_text(index_page(rows, self._reports), encoding="utf-8")
        self._changed, self._due = False, monotonic() + _PAUSE * (monotonic() - began)
