"""Find the lungs and the body in a CT. docs/masks.md explains the rules.

Nothing assumes that the lungs lie clear of the image's border.
"""

from functools import cached_property
from itertools import product

import numpy as np
from scipy import ndimage

from lipreg.anatomy.coarse import COARSE_MM, CoarseCT, bulk, patient
from lipreg.anatomy.hounsfield import AIR_HU, GAS_HU, WATER_HU
from lipreg.anatomy.morphology import (
    box_sums,
    brightest_near,
    closed,
    components,
    dilate,
    erode,
    filled,
    spanned,
)
from lipreg.anatomy.outline import outline
from lipreg.anatomy.reading import Reading
from lipreg.errors import InputError
from lipreg.geometry import AXIAL, Volume

# A core is the middle of a pocket of gas: most of a cube of this width round it is aerated.
WIDER_THAN_TRACHEA_MM, MOSTLY_AERATED = 27.0, 0.75
CORE_DEPTH_MM = 9.0  # how far below a flat wall a pocket's core begins
VESSEL_RADIUS_MM = 6.0  # the widest groove that is closed
# Lungs have at least this much core. A smaller core is passed over, or is too small to be bowel.
LUNG_CORE_ML, LEAST_CORE_ML, BOWEL_CORE_ML = 50.0, 1.0, 5.0
LEAST_LUMEN_ML = 1.5  # smaller dark spaces are bronchi and bullae, which belong to the lung
END_SHARE = 0.2  # of the largest lung's height; a core that reaches no further is not beside it
# In HU: healthy lung lies this far above air, and its vessels this far above it. Emphysema lies
# only just above air. Either changes by `UNEVEN_HU` from voxel to voxel.
HEALTHY_HU, EMPHYSEMA_HU, UNEVEN_HU = 100.0, 15.0, 30.0
# Noise puts the 98th percentile three quartiles above the median. Vessels put it further.
VEIN_QUARTILES = 3.5
# From how many of four directions the body encloses a core, and an emphysematous one on average.
ENCLOSED, WELL_ENCLOSED = 2, 2.5
NOT_CT = "its values are not those of a CT with air and soft tissue"


class Anatomy:
    """What one image shows, as booleans on its grid. `name` is for messages."""

    def __init__(self, reading: Reading, name: str, axes: np.ndarray = AXIAL) -> None:
        self._ct, self._image, self._name = CoarseCT.of(reading, axes), reading.source, name

    @property
    def rough_lungs(self) -> Volume | None:
        """On coarse voxels, if there are any."""
        return Volume(self._lungs[0], self._ct.grid) if self._ct and self._lungs else None

    def lungs(self) -> Volume:
        """The lungs with their vessels, and without the trachea."""
        if self._ct is None or self._lungs is None:
            cause = "it holds no large pocket of gas with the texture of lung"
            raise InputError(
                f"found no lungs in the {self._name}: {cause if self._ct else NOT_CT}; "
                "pass masks of both images, or use the default method and region with none"
            )
        lungs, foreign, pleura_hu = self._lungs
        return self._ct.sharpened(lungs, -np.inf, pleura_hu, barred=foreign & ~lungs)

    def body(self) -> Volume:
        """The patient, filled and without the couch."""
        if (ct := self._ct) is None:
            return outline(self._image, self._name)
        solid = ct.hu > GAS_HU
        if self._lungs is not None:
            solid |= dilate(self._lungs[0], ct.steps(COARSE_MM))
        body = patient(solid, ct.spacing)
        if ct.is_shaded:  # a cone beam's view cuts through pockets of gas
            body = spanned(body, (1, 2))
        if not body.any():
            raise InputError(f"found no body in the {self._name}: it holds no solid tissue")
        return ct.sharpened(body, (AIR_HU + WATER_HU) / 2, np.inf, barred=np.zeros_like(body))

    @cached_property
    def _lungs(self) -> tuple[np.ndarray, np.ndarray, float] | None:
        return _coarse_lungs(self._ct) if self._ct else None


def _coarse_lungs(ct: CoarseCT) -> tuple[np.ndarray, np.ndarray, float] | None:
    """The filled lungs, the gas that is not lung, and the HU of the pleura; or None."""
    air = float(ct.hu.min())
    cores, others = _cores(ct, air)
    if np.count_nonzero(cores) * ct.voxel_ml < LUNG_CORE_ML:
        return None
    parenchyma = float(np.median(ct.hu[cores]))
    pleura = (parenchyma + float(ct.hu.max())) / 2
    gas = (ct.hu < pleura) & ~ct.void
    certain = dilate(cores, ct.steps(CORE_DEPTH_MM), within=gas)

    # Trachea, bowel and room air are darker than lung, but have a rim that looks like it.
    lumen = ((ct.hu < (air + parenchyma) / 2) | others | ct.void) & ~certain
    labels, sizes = components(lumen)
    lumen = (sizes * ct.voxel_ml > LEAST_LUMEN_ML).take(labels)
    foreign = dilate(lumen, ct.steps(2 * COARSE_MM)) & ~certain

    labels, sizes = components(gas & ~foreign | cores)
    lungs = (np.bincount(labels[cores], minlength=len(sizes)) > 0).take(labels)
    # The back of an exhaled lung is nearly solid. It may extend a lung, but joins nothing to it.
    dense = ct.aerated & ~foreign
    dense = dilate(erode(dense, ct.steps(COARSE_MM)), ct.steps(COARSE_MM))
    lungs = dilate(lungs, ct.steps(WIDER_THAN_TRACHEA_MM / 2), within=dense)
    return (
        filled(closed(lungs, ct.steps(VESSEL_RADIUS_MM))),
        dilate(lumen, ct.steps(COARSE_MM)),
        pleura,
    )


def _cores(ct: CoarseCT, air: float) -> tuple[np.ndarray, np.ndarray]:
    """The middles of the wide pockets of gas within the body: those of lung, and the rest."""
    gas = ct.hu < GAS_HU
    window = 2 * ct.steps((WIDER_THAN_TRACHEA_MM - COARSE_MM) / 2) + 1
    wide = box_sums(ct.aerated, window) > MOSTLY_AERATED * window.prod()
    clear = erode(gas & ~ct.void, ct.steps(COARSE_MM))
    walls = _walls(bulk(~gas, ct.spacing))
    labels, sizes = components(wide & clear & (walls >= ENCLOSED))
    volumes = sizes * ct.voxel_ml

    cores, others = np.zeros_like(gas), np.zeros_like(gas)
    boxes, middle = ndimage.find_objects(labels), None
    for label in np.argsort(-volumes, kind="stable")[: np.count_nonzero(volumes > LEAST_CORE_ML)]:
        box = boxes[label - 1]
        core, start, stop = labels[box] == label, box[0].start, box[0].stop
        # In a cone beam the room's air is as dense and as uneven as lung.
        in_room = ct.is_shaded and walls[box][core].mean() < WELL_ENCLOSED
        if in_room or not _is_parenchyma(ct.hu[box] - air, core, walls[box]):
            others[box] |= core & (volumes[label] > BOWEL_CORE_ML)
            continue
        # A second lung lies beside the largest one; a full stomach lies at its end.
        middle = middle or (start + END_SHARE * (stop - start), stop - END_SHARE * (stop - start))
        if start < middle[1] and stop > middle[0]:
            cores[box] |= core
    return cores, others


def _is_parenchyma(density: np.ndarray, core: np.ndarray, walls: np.ndarray) -> bool:
    """Whether a core is lung, given `density` in HU above air.

    Lung is denser than air and uneven throughout, which foam and gas are not. Emphysema can be
    almost air: then vessels must stand out from the noise, and the chest wall must surround it.
    """
    median, quartile, top = np.percentile(density[core], (50, 75, 98))
    dense = median > HEALTHY_HU and top > median + HEALTHY_HU
    veined = top > median + VEIN_QUARTILES * (quartile - median) + UNEVEN_HU
    if not (dense or (median > EMPHYSEMA_HU and veined and walls[core].mean() > WELL_ENCLOSED)):
        return False
    inner = np.where(core, density, 0)
    return bool(np.median((brightest_near(inner) - inner)[core]) > UNEVEN_HU)


def _walls(body: np.ndarray) -> np.ndarray:
    """In how many of the axial plane's four directions each voxel sees the body."""
    hits = np.zeros(body.shape, np.uint8)
    for axis, step in product((1, 2), (1, -1)):
        rows, counts = (a if step == 1 else np.flip(a, axis) for a in (body, hits))
        first = np.where(rows.any(axis), rows.argmax(axis), body.shape[axis]).astype(np.int16)
        places = np.arange(body.shape[axis], dtype=np.int16).reshape(-1, *[1] * (2 - axis))
        counts += places >= np.expand_dims(first, axis)
    return hits
