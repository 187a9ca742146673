"""A cohort's index page, with the doubtful pairs first."""

from collections import Counter
from collections.abc import Container
from typing import Any
from urllib.parse import quote

from lipreg.report.page import render


def index_page(rows: list[dict[str, Any]], reports: Container[str]) -> str:
    """The page for the rows of results.csv. `reports` holds the ids that have a report.html."""
    entries = [
        {
            **row,
            "doubts": _doubts(row) if row["status"] == "ok" else [],
            "link": quote(row["id"])
            + ("/report.html" if row["id"] in reports else "/summary.json"),
        }
        for row in rows
    ]
    entries.sort(key=_rank)
    return render(
        "cohort.html",
        pairs=entries,
        counts=Counter(row["status"] for row in rows),
        doubtful=sum(bool(entry["doubts"]) for entry in entries),
        has_tre=any("tre" in row for row in rows),
    )


def _doubts(row: dict[str, Any]) -> list[str]:
    # The margins keep a pair that was aligned to begin with from being flagged for noise.
    signs = {
        "the field folds": row["det_j_min"] <= 0,
        "the landmark error rose": row.get("tre", 0) > row.get("tre_before", 0) + 0.1,
        "the similarity fell": row["similarity_after"] < row["similarity_before"] - 0.01,
    }
    return [text for text, seen in signs.items() if seen]


def _rank(entry: dict[str, Any]) -> tuple[int, int, float]:
    group = ("failed", "ok", "pending").index(entry["status"])
    return group, -len(entry["doubts"]), entry.get("similarity_after", -1.0)
