"""Find the lungs and the body in a CT. docs/masks.md explains the rules.

What belongs to the lungs is decided on voxels of about 3 mm; only the boundary is drawn at full
resolution. Nothing assumes that the lungs lie clear of the image's border.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from scipy import ndimage

from lipreg.errors import InputError
from lipreg.geometry import Box, Volume, bounding_box, voxels_in
from lipreg.registration.hounsfield import hounsfield_offset, padding

COARSE_MM = 3.0
AIR_HU, GAS_HU, WATER_HU = -1000.0, -300.0, 0.0
DENSEST_LUNG_HU = -200.0
WIDER_THAN_TRACHEA_MM = 27.0
CORE_DEPTH_MM = 9.0  # how far below a flat wall a pocket's core begins
VESSEL_RADIUS_MM = 6.0
SMALLEST_CORE_ML = 50.0
NOT_CT = "its values are not those of a CT with air and soft tissue"
IN_PLANE = np.array([0, 1, 1])


def find_lungs(volume: Volume, *, name: str = "image") -> Volume:
    """The lungs with their vessels and without the trachea, as booleans on the volume's grid."""
    scan = _Scan.of(volume)
    if scan is None or (found := _coarse_lungs(scan)) is None:
        cause = "it holds no large pocket of gas with the texture of lung" if scan else NOT_CT
        raise InputError(f"found no lungs in the {name}: {cause}; pass masks to register it anyway")
    lungs, foreign, pleura_hu = found
    return scan.refine(lungs, -np.inf, pleura_hu, barred=foreign & ~lungs)


def find_body(volume: Volume, *, name: str = "image") -> Volume:
    """The patient, filled and without the couch, as booleans on the volume's grid."""
    scan = _Scan.of(volume)
    if scan is None:
        raise InputError(f"found no body in the {name}: {NOT_CT}")
    found = _coarse_lungs(scan)
    solid = scan.hu > GAS_HU
    if found is not None:
        solid |= _dilate(found[0], scan.steps(COARSE_MM))
    body = _bulk(solid, scan)
    if not body.any():
        raise InputError(f"found no body in the {name}: it holds no solid tissue")
    for plane in body:
        plane[:] = _filled(plane)
    return scan.refine(body, (AIR_HU + WATER_HU) / 2, np.inf, barred=np.zeros_like(body))


@dataclass(frozen=True, eq=False)
class _Scan:
    """A CT turned to axial order, cropped to its tissue and averaged in blocks."""

    volume: Volume
    offset: float
    missing: np.ndarray  # fine voxels of the box without data
    box: Box
    block: np.ndarray  # fine voxels along each axis of a coarse one
    spacing: np.ndarray
    hu: np.ndarray  # clipped to the range from air to water
    void: np.ndarray  # coarse voxels without data

    @classmethod
    def of(cls, volume: Volume) -> "_Scan | None":
        offset = hounsfield_offset(volume)
        if offset is None:
            return None
        axial = volume.oriented()
        missing = padding(axial, offset)
        tissue = axial.array > offset + GAS_HU
        if missing is not None:
            tissue[missing] = False
        if not tissue.any():
            return None
        box = bounding_box(Volume(tissue, axial.grid))
        block = voxels_in(COARSE_MM, axial.grid.spacing)
        array, missing = axial.array[box], None if missing is None else missing[box]
        hu = _block_means(array, missing, offset, block)
        beyond = _empty_columns(array, offset) & ~tissue[box].any(0)
        missing = np.broadcast_to(beyond, array.shape) if missing is None else missing | beyond
        void = missing[:: block[0], :: block[1], :: block[2]].copy()
        return cls(volume, offset, missing, box, block, block * axial.grid.spacing, hu, void)

    @property
    def voxel_ml(self) -> float:
        return float(self.spacing.prod()) / 1000

    @cached_property
    def aerated(self) -> np.ndarray:
        """Lighter than any tissue, even in a scan that was clipped below fat."""
        return self.hu < min(DENSEST_LUNG_HU, self.hu.max() - 50)

    def steps(self, mm: float) -> np.ndarray:
        """Coarse voxels in `mm` along each axis, at least one."""
        return voxels_in(mm, self.spacing)

    def refine(self, mask: np.ndarray, low: float, high: float, *, barred: np.ndarray) -> Volume:
        """The coarse mask on the volume's grid. Near its surface, HU from low to high decide."""
        # 0 a voxel outside the surface, about 0.6 on it, and over 1 a voxel inside.
        depth = _box_sums(mask, np.full(3, 3)) / np.float32(27) + np.float32(0.2) * mask
        depth[barred] = 0
        result = Volume(np.zeros_like(self.volume.array, bool), self.volume.grid)
        values, out = self.volume.oriented().array[self.box], result.oriented().array[self.box]
        along_z, along_y, along_x = map(_interpolation, values.shape, self.block)
        for z, weights in enumerate(along_z):
            (layers,) = weights.nonzero()
            plane = np.tensordot(weights[layers], depth[layers], 1)
            rows, columns = (np.flatnonzero((plane > 0.05).any(axis)) for axis in (1, 0))
            if not rows.size:
                continue
            y, x = (
                slice(max(hit[0] - 1, 0) * size, (hit[-1] + 2) * size)
                for hit, size in zip((rows, columns), self.block[1:], strict=True)
            )
            fine, raw = along_y[y] @ plane @ along_x[x].T, values[z, y, x]
            matches = (raw > low + self.offset) & (raw < high + self.offset)
            out[z, y, x] = ((fine > 0.97) | ((fine > 0.05) & matches)) & ~self.missing[z, y, x]
        return result


def _empty_columns(array: np.ndarray, offset: float) -> np.ndarray:
    """(y, x) air round the patient in every slice. Some scanners pad their circle with it."""
    slices = array[:: max(len(array) // 16, 1)]
    return ~_filled(slices.mean(0, np.float32) > offset + AIR_HU + 12)


def _block_means(
    array: np.ndarray, missing: np.ndarray | None, offset: float, block: np.ndarray
) -> np.ndarray:
    """Mean HU of each block, with padding as air. Short blocks at the end repeat their edge."""
    shape = -(-np.array(array.shape) // block)
    sums = np.zeros(shape, np.float32)
    plane = np.empty((shape * block)[1:], np.float32)
    rows, columns = array.shape[1:]
    for z, total in enumerate(sums):
        layers = np.minimum(np.arange(block[0]) + z * block[0], len(array) - 1)
        slab = np.subtract(array[layers], offset, dtype=np.float32)
        if missing is not None:
            slab[missing[layers]] = AIR_HU
        slab.clip(AIR_HU, WATER_HU, out=slab).sum(0, out=plane[:rows, :columns])
        plane[rows:] = plane[rows - 1]
        plane[:, columns:] = plane[:, columns - 1 : columns]
        for y, x in product(range(block[1]), range(block[2])):
            total += plane[y :: block[1], x :: block[2]]
    return sums / np.float32(block.prod())


def _interpolation(size: int, block: int) -> np.ndarray:
    """The (fine, coarse) matrix that interpolates linearly between the centres of blocks."""
    centres = np.arange(-(-size // block))
    position = np.clip((np.arange(size) + 0.5) / block - 0.5, 0, centres[-1])
    return np.maximum(1 - np.abs(position[:, None] - centres), 0).astype(np.float32)


def _coarse_lungs(scan: _Scan) -> tuple[np.ndarray, np.ndarray, float] | None:
    """The filled lungs, the gas that is not lung, and the HU of the pleura; or None."""
    air = float(scan.hu.min())
    cores, others = _cores(scan, air)
    if np.count_nonzero(cores) * scan.voxel_ml < SMALLEST_CORE_ML:
        return None
    parenchyma = float(np.median(scan.hu[cores]))
    pleura = (parenchyma + float(scan.hu.max())) / 2
    gas = (scan.hu < pleura) & ~scan.void
    certain = _dilate(cores, scan.steps(CORE_DEPTH_MM), within=gas)

    # Trachea, bowel and room air are darker than lung, but have a rim that looks like it.
    lumen = ((scan.hu < (air + parenchyma) / 2) | others | scan.void) & ~certain
    labels, sizes = _components(lumen)
    lumen = (sizes * scan.voxel_ml > 1.5).take(labels)
    foreign = _dilate(lumen, scan.steps(2 * COARSE_MM)) & ~certain

    labels, sizes = _components(gas & ~foreign | cores)
    lungs = (np.bincount(labels[cores], minlength=len(sizes)) > 0).take(labels)
    # The back of an exhaled lung is nearly solid. It may extend a lung, but joins nothing to it.
    dense = scan.aerated & ~foreign
    dense = _dilate(_erode(dense, scan.steps(COARSE_MM)), scan.steps(COARSE_MM))
    lungs = _dilate(lungs, scan.steps(WIDER_THAN_TRACHEA_MM / 2), within=dense)
    return (
        _filled(_closed(lungs, scan.steps(VESSEL_RADIUS_MM))),
        _dilate(lumen, scan.steps(COARSE_MM)),
        pleura,
    )


def _cores(scan: _Scan, air: float) -> tuple[np.ndarray, np.ndarray]:
    """The middles of the wide pockets of gas within the body: those of lung, and the rest."""
    gas = scan.hu < GAS_HU
    window = 2 * scan.steps((WIDER_THAN_TRACHEA_MM - COARSE_MM) / 2) + 1
    wide = _box_sums(scan.aerated, window) > 0.75 * window.prod()
    clear = _erode(gas & ~scan.void, scan.steps(COARSE_MM))
    walls = _walls(_bulk(~gas, scan))
    labels, sizes = _components(wide & clear & (walls >= 2))
    volumes = sizes * scan.voxel_ml

    cores, others = np.zeros_like(gas), np.zeros_like(gas)
    boxes, middle = ndimage.find_objects(labels), None
    for label in np.argsort(-volumes, kind="stable")[: np.count_nonzero(volumes > 1)]:
        box = boxes[label - 1]
        core, start, stop = labels[box] == label, box[0].start, box[0].stop
        if not _is_parenchyma(scan.hu[box] - air, core, walls[box]):
            others[box] |= core & (volumes[label] > 5)
            continue
        # A second lung lies beside the largest one; a full stomach lies at its end.
        middle = middle or (0.8 * start + 0.2 * stop, 0.2 * start + 0.8 * stop)
        if start < middle[1] and stop > middle[0]:
            cores[box] |= core
    return cores, others


def _is_parenchyma(density: np.ndarray, core: np.ndarray, walls: np.ndarray) -> bool:
    """Whether a core is lung, given `density` in HU above air.

    Lung is denser than air and uneven throughout, which foam and gas are not. Emphysema can be
    almost air: then vessels must stand out from the noise, and the chest wall must surround it.
    """
    median, quartile, top = np.percentile(density[core], (50, 75, 98))
    dense = median > 100 and top > median + 100
    veined = median > 15 and top > median + 3.5 * (quartile - median) + 30
    if not (dense or (veined and walls[core].mean() > 2.5)):
        return False
    inner = np.where(core, density, 0)
    return bool(np.median((ndimage.maximum_filter(inner, 3) - inner)[core]) > 30)


def _bulk(solid: np.ndarray, scan: _Scan) -> np.ndarray:
    """The large, thick parts of `solid`: the patient, and not the shell of the couch."""
    reach = scan.steps(VESSEL_RADIUS_MM - 1) * IN_PLANE
    labels, sizes = _components(_erode(solid, reach))
    return _dilate((sizes > 0.1 * sizes.max()).take(labels), reach + IN_PLANE, within=solid)


def _walls(body: np.ndarray) -> np.ndarray:
    """In how many of the axial plane's four directions each voxel sees the body."""
    hits = np.zeros(body.shape, np.uint8)
    for axis, step in product((1, 2), (1, -1)):
        layers, counts = (np.moveaxis(a, axis, 0)[::step] for a in (body, hits))
        seen = np.zeros(layers.shape[1:], bool)
        for layer, count in zip(layers, counts, strict=True):
            seen |= layer
            count += seen
    return hits


def _components(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Labels and the voxel count of each, which is 0 for the background."""
    labels, count = ndimage.label(mask, output=np.intp)
    return labels, np.bincount(labels[mask], minlength=count + 1)


def _box_sums(mask: np.ndarray, window: np.ndarray) -> np.ndarray:
    """How many voxels are set in an odd `window` round each one. Edges repeat outwards."""
    sums = np.pad(mask, [(n // 2, n // 2) for n in window], "edge").astype(np.int16)
    for axis, (size, width) in enumerate(zip(mask.shape, window, strict=True)):
        rows = sums.swapaxes(0, axis)
        total = rows[:size].copy("K")
        for shift in range(1, width):
            total += rows[shift : shift + size]
        sums = total.swapaxes(0, axis)
    return sums


def _filled(mask: np.ndarray) -> np.ndarray:
    """`mask` with its holes, several times faster than `ndimage.binary_fill_holes`."""
    labels, _ = ndimage.label(np.pad(~mask, 1, constant_values=True))
    return np.asarray(labels[(slice(1, -1),) * mask.ndim] != labels.flat[0])


def _dilate(mask: np.ndarray, steps: np.ndarray, *, within: np.ndarray | None = None) -> np.ndarray:
    """Grow by `steps` voxels along each axis, never across a voxel that is not `within`."""
    grown, allowed = mask.copy(), None if within is None else within | mask
    for step in range(steps.max()):
        # A cube between every two crosses makes a fair ball.
        start = grown.copy()
        for axis in np.flatnonzero(steps > step):
            source = grown.copy() if step % 3 == 1 else start
            before, after = source.swapaxes(0, axis), grown.swapaxes(0, axis)
            after[1:] |= before[:-1]
            after[:-1] |= before[1:]
            if allowed is not None:
                grown &= allowed
    return grown


def _erode(mask: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Shrink, but not from the image's border."""
    return ~_dilate(~mask, steps)


def _closed(mask: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """`mask` with its grooves filled. What touches the border is taken to continue past it."""
    padded = np.pad(mask, [(n, n) for n in steps], "edge")
    return _erode(_dilate(padded, steps), steps)[tuple(slice(n, -n) for n in steps)]
