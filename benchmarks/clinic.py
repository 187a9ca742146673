"""Hard cases, and how well the uncertainty knows the error.

python -m benchmarks.clinic STUDY PAIR...
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import mannwhitneyu

import lipreg
from benchmarks.dirlab.cases import PairFolder
from benchmarks.faults import Where, cone_beam, flooded, in_cone, relabelled, rigid
from benchmarks.studies import attempt, run_study
from lipreg.anatomy.reading import Reading
from lipreg.fields.resample import resample
from lipreg.fields.sampling import values_at
from lipreg.geometry import Volume, mapped
from lipreg.io.images import read_volume
from lipreg.io.points import read_point_pairs
from lipreg.registration.lungs import find_lungs

CLEAR_MM = 8.0  # a point is healthy if it is this far from what was painted
SMALL_MM, LARGE_MM = 1.5, 3.0
BANDS_MM = (0, 0.5, 1, 2, 3, 6, np.inf)
_AROUND = CLEAR_MM * np.r_[np.eye(3), -np.eye(3)]


class Case(NamedTuple):
    name: str
    images: tuple[Volume, ...]
    points: tuple[np.ndarray, ...]
    healthy: np.ndarray


def faults(folders: list[Path]) -> None:
    """Each fault on each CT pair, against the clean pair's error at the same points."""
    rows, scored = defaultdict(list), []
    for folder in folders:
        for case in _cases(folder):
            result = attempt(*case.images)
            errors, expected = _scored(result, case.points)
            if case.name == "clean":
                clean = errors
            else:
                scored.append((errors, expected))
            summary, healthy = result.summary, case.healthy
            before = np.linalg.norm(np.subtract(*case.points), axis=1)[healthy].mean()
            hidden = errors[~healthy].mean() if not healthy.all() else 0
            excess = errors[healthy].mean() - clean[healthy].mean()
            warned = bool(summary["warning"])
            row = before, errors[healthy].mean(), excess, hidden, warned, summary["seconds"]
            rows[case.name].append(row)
            print(folder.name, case.name, summary["status"], *np.round(row, 2), flush=True)
    print("fault: mm before, healthy, more than clean (worst), the rest; share warned; seconds")
    for name, values in rows.items():
        worst = max(row[2] for row in values)
        print(
            name,
            "{:.1f} {:.2f} {:+.2f} ({worst:+.2f}) {:.1f} {:.0%} {:.1f}".format(
                *np.mean(values, 0), worst=worst
            ),
        )
    _calibration(scored)


def calibration(folders: list[Path]) -> None:
    """The pairs as they are. Only those that are not CT get the folder's masks."""
    scored = []
    for folder in folders:
        images, masks, _ = PairFolder(folder.name, folder).read()
        given: dict[str, Any] = {}
        if masks[0] and not Reading.of(images[0]).is_ct:
            given = {"fixed_mask": masks[0], "moving_mask": masks[1]}
        result = attempt(*images, **given)
        figures = []
        for group, points in _groups(folder, images).items():
            scored.append(errors := _scored(result, points))
            before = np.linalg.norm(np.subtract(*points), axis=1).mean()
            figures.append(f"{group} {before:.2f} > {errors[0].mean():.3f} mm")
        line = "{status}, {seconds:.1f} s, similarity {similarity_after:.2f}; {warning}"
        print(folder.name, *figures, line.format(**result.summary), sep=", ", flush=True)
    _calibration(scored)


def labels(folders: list[Path]) -> None:
    """Dice of {fixed,moving}_labels.nii.gz inside scored.nii.gz, for three seeds."""
    for folder in folders:
        names = ("fixed", "moving", "fixed_labels", "moving_labels", "scored")
        fixed, moving, *maps, scored = (read_volume(folder / f"{name}.nii.gz") for name in names)
        results = {f"seed {seed}": attempt(fixed, moving, seed=seed) for seed in range(3)}
        for name, result in {"unregistered": None, **results}.items():
            carried = resample(maps[1], fixed.grid, result and result.deformation, labels=True)
            a, b = (part.array[scored.array > 0] for part in (maps[0], carried))
            dice = [
                2 * np.sum((a == n) & (b == n)) / (np.sum(a == n) + np.sum(b == n))
                for n in np.unique(a[a > 0])
            ]
            print(
                folder.name,
                name,
                np.round(dice, 3),
                result and f"{result} {result.summary['seconds']:.1f} s",
            )


def _cases(folder: Path) -> Iterator[Case]:
    images, _, (in_lungs, _) = PairFolder(folder.name, folder).read()
    points = tuple(map(np.concatenate, zip(*_groups(folder, images).values(), strict=True)))
    everywhere = np.ones(len(points[0]), bool)
    yield Case("clean", images, points, everywhere)
    for name, matrix in {
        "turned by 45°": rigid((1, 2, 3), 45),
        "prone": rigid((0, 0, 1), 180),
    }.items():
        turned = images[0], relabelled(images[1], matrix)
        yield Case(name, turned, (points[0], mapped(matrix, points[1])), everywhere)

    (middle, _, _), (_, back, _), (_, _, low) = np.percentile(in_lungs, (50, 70, 35), axis=0)
    diseases: dict[str, tuple[int, Where]] = {
        "left lung opaque": (0, lambda x, y, z: x > middle),
        "right lung opaque, moving": (1, lambda x, y, z: x < middle),
        "effusion": (1, lambda x, y, z: y > back),
        "consolidation": (1, lambda x, y, z: (x < middle) & (z < low)),
    }
    lungs = list(map(find_lungs, images))
    for name, (side, where) in diseases.items():
        sick = list(images)
        sick[side] = flooded(images[side], lungs[side], where)
        painted = Volume(sick[side].array != images[side].array, sick[side].grid)
        near = values_at(painted, points[side][:, None] + np.r_[_AROUND, _AROUND / 3])
        yield Case(name, tuple(sick), points, near.max((1, 2)) == 0)

    centre = in_lungs[in_lungs[:, 0] < middle].mean(0)
    seen = in_cone(centre, CLEAR_MM)(*points[0].T)
    yield Case(
        "cone beam, moving",
        (images[0], cone_beam(images[1], centre)),
        points,
        in_cone(centre, CLEAR_MM)(*points[1].T),
    )
    yield Case("cone beam", (cone_beam(images[0], centre), images[1]), points, seen)


def _groups(folder: Path, images: tuple[Volume, ...]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    files = {"points": [folder / "fixed_points.csv", folder / "moving_points.csv"]}
    files |= PairFolder(folder.name, folder).further_points()
    fixed, moving = (image.grid for image in images)
    return {name: read_point_pairs(a, b, fixed, moving) for name, (a, b) in files.items()}


def _scored(result: lipreg.Result, points: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    """The true and the expected errors."""
    errors = np.linalg.norm(result.deformation.forward(points[0]) - points[1], axis=1)
    return errors, result.uncertainty_at(points[0])


def _calibration(scored: Sequence[tuple[np.ndarray, ...]]) -> None:
    errors, expected = np.concatenate(scored, 1)
    large, small = expected[errors > LARGE_MM], expected[errors < SMALL_MM]
    area = mannwhitneyu(large, small).statistic / (len(large) * len(small))
    print(f"area under the ROC curve {area:.3f}, for {len(large)} large and {len(small)} small")
    print("expected mm: points, mean expected, mean true, 95% of true, share over 3 mm")
    for low, high in pairwise(BANDS_MM):
        if (band := (expected >= low) & (expected < high)).any():
            true = errors[band]
            figures = expected[band].mean(), true.mean(), np.percentile(true, 95)
            print(
                f"{low} to {high}:",
                band.sum(),
                *np.round(figures, 1),
                f"{np.mean(true > LARGE_MM):.0%}",
            )


if __name__ == "__main__":
    run_study(__doc__, faults, calibration, labels)
