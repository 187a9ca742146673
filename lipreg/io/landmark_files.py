"""Landmark files parsed to numbers, with whatever each says about their meaning."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lipreg.errors import InputError
from lipreg.io.tables import (
    NUMBER,
    Row,
    Table,
    column_name,
    find_table,
    read_text,
    records,
    splittings,
)

# Column names, and the units that they state and that they suggest.
_HEADERS = {
    "lps": ("lps", None),
    "ras": ("ras", None),
    "xyz": (None, "lps"),
    "ijk": (None, "voxel"),
}
_ID_COLUMNS = ("id", "label", "name", "landmark", "point")
_TOTAL = re.compile(r"(grand )?(total|sum|mean|average|median|sd|std|stdev):?", re.IGNORECASE)
_SLICER_FRAMES = {"0": "ras", "ras": "ras", "1": "lps", "lps": "lps"}
_MM_PER_UNIT = {"mm": 1.0, "um": 0.001}


# The columns of Slicer's tables, with the key and the usual value that each has in its markups.
SLICER_FLAGS = {
    "selected": ("selected", True),
    "visible": ("visibility", True),
    "locked": ("locked", False),
}
_NOT_PLACED = ("0", "false", "no", "undefined", "missing", "preview")

type Notes = dict[str, str]  # a point's name and other cells, under the headers as they were typed


class Landmarks(NamedTuple):
    values: np.ndarray  # (N, 3), as written
    ids: list[str]  # may be empty
    stated: str | None = None  # units that the file declares, whatever the user says
    default: str | None = None  # "lps" unless the user says otherwise, or "voxel" of either base
    notes: Sequence[Notes] = ()  # may be empty


def note_of(notes: Notes, column: str) -> str:
    return next((text for header, text in notes.items() if column_name(header) == column), "")


def read_landmarks(path: Path, label: str) -> Landmarks:
    text = read_text(path, label)
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        return _markups(text, label)
    if path.suffix.lower() == ".fcsv" or "markups fiducial file" in text[:100].lower():
        return _fiducials(text, label)
    if elastix := re.match(r"\s*(index|point)\s+(\d+)[^\S\n]*\n", text, re.IGNORECASE):
        values = _bare_table(text, label).values
        if len(values) != int(elastix[2]):
            raise InputError(f"{label} announces {elastix[2]} points but holds {len(values)}")
        return Landmarks(values, [], "voxel0" if elastix[1].lower() == "index" else "lps")
    if table := find_table(text, lambda header: _axes(header) is not None, label):
        return _named_table(table, label)
    return _bare_table(text, label)._replace(
        default="lps" if path.suffix.lower() == ".pts" else None
    )


def _markups(text: str, label: str) -> Landmarks:
    values, ids, notes = [], [], []
    try:
        for markup in json.loads(text)["markups"]:
            frame = _SLICER_FRAMES[markup.get("coordinateSystem", "LPS").lower()]
            unit = markup.get("coordinateUnits", "mm")  # a name, or [code, scheme, meaning]
            scale = _MM_PER_UNIT[unit if isinstance(unit, str) else unit[0]]
            signs = np.array([-1, -1, 1] if frame == "ras" else [1, 1, 1])
            for point in markup.get("controlPoints", ()):
                ids.append(str(point.get("label", "")))
                if point.get("positionStatus", "defined") != "defined":
                    raise InputError(
                        f"{label}: point {len(ids)} has not been placed; place or delete it"
                    )
                values.append(np.array(point["position"], float).reshape(3) * signs * scale)
                flags = {c: str(int(point[k])) for c, (k, _) in SLICER_FLAGS.items() if k in point}
                description = str(point.get("description", ""))
                notes.append({"label": ids[-1], "description": description, **flags})
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(
            f"{label} is not a 3D Slicer markups file: valid JSON, in mm or µm"
        ) from None
    return Landmarks(np.reshape(values, (-1, 3)), ids, "lps", notes=notes)


def _fiducials(text: str, label: str) -> Landmarks:
    system = re.search(r"#\s*CoordinateSystem\s*=\s*(\w+)", text, re.IGNORECASE)
    if system and system[1].lower() not in _SLICER_FRAMES:
        raise InputError(f"{label} has CoordinateSystem {system[1]}; save it as LPS or RAS")
    rows = [row for row in _best_splitting(text, label) if not row.cells[0].startswith("#")]
    for line, cells in rows:
        # Slicer appends the position's status to the 14 declared columns; 2 means placed.
        if cells[14:15] not in ([], ["2"]):
            raise InputError(f"{label}, line {line}: the point has not been placed")
    values = _numbers([Row(line, [*cells, "", "", ""][1:4]) for line, cells in rows], label)
    ids = ["".join(row.cells[11:12]) for row in rows]
    columns = {"label": 11, "description": 12, "selected": 9, "visible": 8, "locked": 10}
    notes = [{name: "".join(row.cells[n : n + 1]) for name, n in columns.items()} for row in rows]
    return Landmarks(
        values, ids, _SLICER_FRAMES[system[1].lower()] if system else None, notes=notes
    )


def _axes(header: list[str]) -> tuple[str, list[str]] | None:
    """Which of `_HEADERS` a row is, and its three columns. They may add "mm", as in "X (mm)"."""
    plain = {re.sub(r"_?[(\[]?mm[)\]]?$", "", column): column for column in header}
    for letters in _HEADERS:
        if set(letters) <= plain.keys():
            return letters, [plain[letter] for letter in letters]
    return None


def _named_table(table: Table, label: str) -> Landmarks:
    (header, *rows), others = table.rows, list(table.rows[0].cells)
    axes = _axes(header.cells)
    assert axes is not None
    letters, columns = axes
    _refuse_totals(rows, label)
    found = records([header, *(row for row in rows if not _is_comment(row))], label)
    for line, row in found:
        if row.get("defined", "").lower() in _NOT_PLACED:
            raise InputError(
                f"{label}, line {line}: the point has not been placed; place or delete it"
            )
    values = _numbers([Row(line, [row[c] for c in columns]) for line, row in found], label)
    key = next((column for column in _ID_COLUMNS if column in header.cells), None)
    # No coordinates of any kind would still be right once the points have been carried.
    while axes := _axes(others):
        others = [column for column in others if column not in axes[1]]
    typed = dict(zip(header.cells, (cell.lstrip("# ") for cell in table.typed_header), strict=True))
    notes = [{typed[column]: row[column] for column in others if column} for _, row in found]
    return Landmarks(
        values, [row[key] for _, row in found] if key else [], *_HEADERS[letters], notes
    )


def _bare_table(text: str, label: str) -> Landmarks:
    rows = [row for row in _best_splitting(text, label) if not _is_comment(row)]
    # Two numbers make a row data, so that a typo in the first point cannot pass for a title.
    start = next((at for at, row in enumerate(rows) if _count_numbers(row) >= 2), None)
    if start is None:
        raise InputError(f"{label} holds no rows of three coordinates")
    titles, rows = rows[:start], rows[start:]
    _refuse_totals(rows, label)
    if not any(row.cells[0] for row in rows):
        rows = [Row(line, cells[1:]) for line, cells in rows]
    width = len(rows[0].cells)
    for line, cells in titles:
        if len(cells) == width:
            raise InputError(f"{label}, line {line}: neither three numbers nor the header x, y, z")
    ids = [row.cells[0] for row in rows] if width == 4 else []
    for line, cells in rows:
        if len(cells) != width or width not in (3, 4):
            raise InputError(
                f"{label}, line {line}: {' '.join(cells)[:40]!r} is not three coordinates; "
                "a table with other columns needs the header x, y, z"
            )
    if ids and not _are_ids(ids):
        raise InputError(f"{label} has four columns; add a header row that names x, y and z")
    values = _numbers([Row(line, cells[-3:]) for line, cells in rows], label)
    return Landmarks(values, ids, notes=[{"label": name} for name in ids])


def _are_ids(cells: list[str]) -> bool:
    counts_up = any(cells == [str(n + first) for n in range(len(cells))] for first in (0, 1))
    return counts_up or not any(map(NUMBER.fullmatch, cells))


def _best_splitting(text: str, label: str) -> list[Row]:
    """Under the right separator the most rows have three numbers."""
    return max(
        splittings(text, label),
        key=lambda rows: sum(min(_count_numbers(row), 3) for row in rows),
        default=[],
    )


def _count_numbers(row: Row) -> int:
    return sum(NUMBER.fullmatch(cell) is not None for cell in row.cells)


def _is_comment(row: Row) -> bool:
    """Not every "#" starts one: "#1" may be an id, and "#N/A" stands for a lost coordinate."""
    first = row.cells[0]
    return first.startswith("#") and (not first[1:2].strip() or _count_numbers(row) < 2)


def _refuse_totals(rows: list[Row], label: str) -> None:
    for line, cells in rows:
        if total := next(filter(_TOTAL.fullmatch, cells), None):
            raise InputError(f"{label}, line {line}: the row {total!r} is no landmark; delete it")


def _numbers(rows: list[Row], label: str) -> np.ndarray:
    has_decimal_points = any("." in cell for row in rows for cell in row.cells)
    for line, cells in rows:
        for cell in cells:
            if not NUMBER.fullmatch(cell):
                problem = (
                    f"{cell[:20]!r} is not a plain number" if cell else "a coordinate is missing"
                )
                raise InputError(f"{label}, line {line}: {problem}")
            if has_decimal_points and "," in cell:
                raise InputError(
                    f"{label}, line {line}: {cell!r} has a comma where other numbers have a point; "
                    "use one decimal mark and no thousands separator"
                )
    cells = [cell.replace(",", ".").replace("−", "-") for row in rows for cell in row.cells]
    return np.array([float(cell) for cell in cells]).reshape(-1, 3)
