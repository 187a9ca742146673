"""Volumes that are computed a slab at a time, so that one can be written without being held."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import DTypeLike

from lipreg.geometry import Box, Grid, Volume

# The temporaries of so many voxels stay in the cache, and their memory is reused without faults.
SLAB_VOXELS = 2**18
# glibc hands freed memory back to the system, to be faulted in again, once it exceeds twice the
# largest block that was ever freed. It counts blocks up to 32 MiB, so one of that size is freed.
np.empty(2**25 - 2**16, np.uint8)


def thin_slabs(shape: tuple[int, ...], voxels: int = SLAB_VOXELS) -> list[slice]:
    """Runs of whole slices, each a piece of work for one core."""
    step = max(voxels // (shape[1] * shape[2]), 1)
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


@dataclass(frozen=True, eq=False)
class Stream:
    """Each of the `components`, of which a field has three, gives its values on a run of slices."""

    grid: Grid
    components: Sequence[Callable[[slice], np.ndarray]]
    dtype: DTypeLike = np.float32
    slab_voxels: int = SLAB_VOXELS

    @classmethod
    def of(cls, volume: Volume) -> "Stream":
        parts = np.moveaxis(volume.array, 3, 0) if volume.array.ndim == 4 else [volume.array]
        return cls(volume.grid, [part.__getitem__ for part in parts], volume.array.dtype)

    @property
    def pieces(self) -> list[tuple[int, slice]]:
        """Each component's slabs, in the order of a NIfTI file."""
        slabs = thin_slabs(self.grid.shape, self.slab_voxels)
        return list(product(range(len(self.components)), slabs))

    def within(self, grid: Grid, box: Box, fill: float) -> "Stream":
        """This one, of one component, as the `box` of a larger grid that is otherwise `fill`."""
        (inner,), along = self.components, box[0]

        def slab(rows: slice) -> np.ndarray:
            values = np.full((rows.stop - rows.start, *grid.shape[1:]), fill, self.dtype)
            start, stop = max(rows.start, along.start), min(rows.stop, along.stop)
            if start < stop:
                own = inner(slice(start - along.start, stop - along.start))
                values[start - rows.start : stop - rows.start, *box[1:]] = own
            return values

        return Stream(grid, [slab], self.dtype, self.slab_voxels)

    def volume(self) -> Volume:
        """All of it. A field lies by component in memory."""
        from lipreg.cores import in_parallel  # it imports torch, which reading does not need

        array = np.empty((len(self.components), *self.grid.shape), self.dtype)

        def fill(piece: tuple[int, slice]) -> None:
            array[piece] = self.components[piece[0]](piece[1])

        in_parallel(fill, self.pieces)
        return Volume(array[0] if len(array) == 1 else np.moveaxis(array, 0, -1), self.grid)
