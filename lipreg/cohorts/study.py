"""Lung function for every registered pair, as one table."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lipreg.cohorts.fingerprints import stamp
from lipreg.cohorts.listing import set_beside
from lipreg.cohorts.privacy import reason_of, without_names
from lipreg.cohorts.table import FUNCTION, Pair
from lipreg.errors import InputError
from lipreg.io.folders import owned_folder
from lipreg.io.tables import write_table
from lipreg.report.page import render

RECORD = "maps.json"  # a pair's rows, and the stamp of what they came from

type Rows = list[dict[str, Any]]
# Runs tasks by name, and yields each name with its result or exception.
type Runner = Callable[[Mapping[str, Callable[[], Any]]], Iterable[tuple[str, Any]]]


def study(
    pairs: list[Pair],
    summaries: Mapping[str, Mapping[str, Any]],
    source: Path,
    output: Path,
    run: Runner,
    **options: Any,
) -> tuple[Rows, dict[str, str]]:
    """Map the cohort in `source`. Returns the table, and why any pair could not be mapped."""
    found: dict[str, Any] = {}
    tasks = {}
    for pair in (pair for pair in pairs if summaries[pair.id]["status"] == "ok"):
        job = _Mapping.of(pair, source / pair.id, output / pair.id, **options)
        if (rows := job.saved()) is None:
            tasks[pair.id] = job.computed
        found[pair.id] = rows
    found |= dict(run(tasks)) if tasks else {}
    table: Rows = []
    causes = {name: reason_of(rows) for name, rows in found.items() if not isinstance(rows, list)}
    for pair in pairs:
        summary = summaries[pair.id]
        reason = without_names(causes[pair.id], pair, output) if pair.id in causes else ""
        reason = reason or summary["reason"]
        head = {"id": pair.id, **pair.kept, "status": "failed" if reason else "ok"}
        tail = {key: summary.get(key) for key in ("uncertainty_mm", "warning", "version")}
        table += [
            head | row | tail | {"reason": reason} for row in ([{}] if reason else found[pair.id])
        ]
    fullest = max(table, key=len)
    table = [dict.fromkeys(fullest) | row for row in table]
    firsts = {row["id"]: row for row in reversed(table)}
    try:
        with owned_folder(output, FUNCTION, "study") as stage:
            page = render("study.html", rows=[firsts[pair.id] for pair in pairs])
            (stage / FUNCTION[0]).write_text(page, "utf-8")
            write_table(stage / FUNCTION[1], table)
    except PermissionError:
        set_beside(output / FUNCTION[1], table)
    return table, causes


@dataclass(frozen=True)
class _Mapping:
    """The maps of one pair, from the registration in `source`."""

    name: str
    source: Path
    output: Path
    inputs: dict[str, Any]
    options: dict[str, Any]
    images: bool

    @classmethod
    def of(
        cls,
        pair: Pair,
        source: Path,
        output: Path,
        *,
        images: bool,
        inhale: str,
        hu_offset: float | None,
    ) -> "_Mapping":
        inputs: dict[str, Any] = {
            side: pair.inputs[side] for side in ("fixed", "moving") if side in pair.inputs
        }
        inputs |= {"labels": pair.lobes} if pair.lobes else {}
        options = {"inhale": pair.inhale if inhale == "auto" else inhale, "hu_offset": hu_offset}
        return cls(pair.id, source, output, inputs, options, images)

    def saved(self) -> Rows | None:
        """The rows of an earlier run, if they are up to date."""
        with suppress(InputError, OSError, ValueError, LookupError, TypeError):
            saved = json.loads((self.output / RECORD).read_bytes())
            is_whole = all((self.output / name).is_file() for name in saved["files"])
            if (
                is_whole
                and saved["stamp"] == self._stamp()
                and (saved["images"] or not self.images)
            ):
                return list(saved["rows"])
        return None

    def computed(self) -> Rows:
        from lipreg.api.maps import maps

        record = {"stamp": self._stamp(), "images": self.images}
        found = maps(self.source, **self.inputs, **self.options)
        names = found.names(images=self.images)
        with owned_folder(self.output, [*names, RECORD], "maps", inputs=found.input_files) as stage:
            found.write(stage, images=self.images)
            (stage / RECORD).write_text(json.dumps(record | {"files": names, "rows": found.table}))
        return found.table

    def _stamp(self) -> Any:
        files = self.inputs | {"transform": self.source / "transform.safetensors"}
        return stamp(Pair(self.name, files), self.options | {"by": version("lipreg")})
