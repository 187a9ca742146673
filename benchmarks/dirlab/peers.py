"""elastix, greedy and ConvexAdam, from the same masks and with the lungs' centroids together.

Each runs its fit and returns a function that gives the field, so that only the fit is timed.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel
import numpy as np
import SimpleITK as sitk
import torch

from lipreg.anatomy.hounsfield import hounsfield_offset
from lipreg.fields.deformation import lattice_grid
from lipreg.geometry import Grid, Volume, bounding_box
from lipreg.io.images import read_volume, to_sitk

Field = Callable[[], Volume]
GRID_MM = 1.5
MARGIN_MM = 15.0
AIR, WALL = -1000, -100


def elastix(images: Sequence[Volume], masks: Sequence[Volume]) -> Field:
    import itk

    def to_itk(volume: Volume) -> object:
        image, header = itk.image_from_array(np.ascontiguousarray(volume.array)), volume.grid
        image.SetOrigin(header.affine[:3, 3].tolist())
        image.SetSpacing(header.spacing[::-1].tolist())
        image.SetDirection(itk.matrix_from_array(header.direction[:, ::-1].copy()))
        return image

    shift = _centroid(masks[1]) - _centroid(masks[0])
    fixed, moving = map(_painted, images, masks)
    settings = itk.ParameterObject.New()
    recipe = settings.GetDefaultParameterMap("bspline", 4, 10.0)
    recipe["Registration"] = ["MultiResolutionRegistration"]
    recipe["Metric"] = ["AdvancedNormalizedCorrelation"]
    recipe["MaximumNumberOfIterations"] = ["500"]
    recipe["ImageSampler"] = ["RandomSparseMask"]
    recipe["ErodeMask"] = ["false"]  # or the coarse levels keep little of the lungs
    recipe["GridSpacingSchedule"] = ["8", "4", "2", "1"]  # it finds more of a deep breath
    recipe["WriteResultImage"] = ["false"]
    settings.AddParameterMap(recipe)
    method = itk.ElastixRegistrationMethod.New(to_itk(fixed), to_itk(_shifted(moving, -shift)))
    method.SetFixedMask(to_itk(Volume(_dilated(masks[0]).astype(np.uint8), fixed.grid)))
    method.SetParameterObject(settings)
    method.SetLogToConsole(False)
    method.SetNumberOfThreads(torch.get_num_threads())
    method.Update()

    def field() -> Volume:
        grid = lattice_grid(fixed.grid.crop(bounding_box(masks[0], MARGIN_MM)), 2.0)
        vectors = itk.transform_to_displacement_field_filter(
            method.GetCombinationTransform(),
            reference_image=to_itk(Volume(np.zeros(grid.shape, np.float32), grid)),
            use_reference_image=True,
        )
        return Volume((itk.array_from_image(vectors) + shift).astype(np.float32), grid)

    return field


def greedy(images: Sequence[Volume], masks: Sequence[Volume]) -> Field:
    from picsl_greedy import Greedy3D

    (fixed, moving), (mask, _), shift = _on_common_grid(list(map(_painted, images, masks)), masks)
    tool = Greedy3D()
    with _silenced():
        tool.execute(
            "-i fixed moving -gm mask -m WNCC 2x2x2 -n 100x100x50x20 -s 3vox 0.7vox -wp 0 "
            f"-threads {torch.get_num_threads()} -V 0 -o warp",
            fixed=to_sitk(fixed),
            moving=to_sitk(moving),
            mask=to_sitk(Volume(_dilated(mask).astype(np.float32), mask.grid)),
            warp=None,
        )
    return lambda: Volume((sitk.GetArrayFromImage(tool["warp"]) + shift).astype("f4"), fixed.grid)


def convexadam(images: Sequence[Volume], masks: Sequence[Volume]) -> Field:
    from convexAdam.convex_adam_MIND import convex_adam_pt

    (fixed, moving), regions, shift = _on_common_grid(images, masks)
    with TemporaryDirectory() as folder:
        paths = [Path(folder, f"{side}.nii") for side in ("fixed", "moving")]
        for path, region in zip(paths, regions, strict=True):
            nibabel.save(nibabel.Nifti1Image(region.array, np.eye(4)), path)
        voxels = convex_adam_pt(
            *(torch.from_numpy(image.array) for image in (fixed, moving)),
            mind_r=1, mind_d=2, grid_sp=4, disp_hw=6, lambda_weight=0.65, selected_niter=50,
            selected_smooth=3, use_mask=True, ic=True, path_fixed_mask=paths[0],
            path_moving_mask=paths[1], dtype=torch.float32, device=torch.device("cpu"),
        )  # fmt: skip
    return lambda: Volume((voxels @ fixed.grid.affine[:3, :3].T + shift).astype("f4"), fixed.grid)


# Each with the module that it needs.
PEERS = {
    "elastix": (elastix, "itk"),
    "greedy": (greedy, "picsl_greedy"),
    "convexadam": (convexadam, "convexAdam"),
}


def _centroid(mask: Volume) -> np.ndarray:
    return mask.grid.to_world(2 * np.argwhere(mask.array[::2, ::2, ::2]).mean(0))


def _shifted(volume: Volume, shift: np.ndarray) -> Volume:
    affine = volume.grid.affine.copy()
    affine[:3, 3] += shift
    return Volume(volume.array, Grid(volume.grid.shape, affine))


def _painted(image: Volume, mask: Volume) -> Volume:
    """HU clipped to the lung window. In CT, all outside the mask becomes chest wall."""
    offset = hounsfield_offset(image)
    clipped = (image.array.astype(np.float32) - (offset or 0)).clip(AIR, WALL)
    return Volume(clipped if offset is None else np.where(mask.array, clipped, WALL), image.grid)


def _dilated(mask: Volume) -> np.ndarray:
    grown = mask.array != 0
    for axis, spacing in enumerate(mask.grid.spacing):
        view = np.moveaxis(grown, axis, 0)
        for _ in range(max(round(4 / spacing), 1)):
            view[1:] |= view[:-1]
            view[:-1] |= view[1:]
    return grown


def _on_common_grid(
    images: Sequence[Volume], masks: Sequence[Volume]
) -> tuple[list[Volume], list[Volume], np.ndarray]:
    """Images and masks on one isotropic grid round both lungs, and the shift that took."""
    shift = _centroid(masks[1]) - _centroid(masks[0])
    images, masks = ([fixed, _shifted(moving, -shift)] for fixed, moving in (images, masks))
    base = images[0].grid
    corners = [mask.grid.crop(bounding_box(mask, MARGIN_MM)).corners() for mask in masks]
    indices, step = base.to_index(np.concatenate(corners)), GRID_MM / base.spacing
    # ConvexAdam needs sizes that its pooling divides.
    grid = base.subgrid(indices.min(0), step, 4 * np.ceil(np.ptp(indices, axis=0) / step / 4))
    reference = to_sitk(Volume(np.zeros(grid.shape, np.uint8), grid))

    def resampled(volume: Volume, order: int, fill: float) -> Volume:
        image = to_sitk(Volume(volume.array.astype(np.float32), volume.grid))
        return read_volume(sitk.Resample(image, reference, sitk.Transform(), order, fill))

    return (
        [resampled(image, sitk.sitkLinear, WALL) for image in images],
        [resampled(mask, sitk.sitkNearestNeighbor, 0) for mask in masks],
        shift,
    )


@contextmanager
def _silenced() -> Iterator[None]:
    """greedy prints from C++ at any verbosity."""
    with open(os.devnull, "w") as sink:
        saved = os.dup(1)
        os.dup2(sink.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(saved, 1)
            os.close(saved)
