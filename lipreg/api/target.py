"""Where `apply` puts what it carries: on which grid, and into what kind of file."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from lipreg.anatomy.hounsfield import hounsfield_offset
from lipreg.api.imported import EVERYWHERE
from lipreg.api.result import OTHER_SIDE, Result
from lipreg.errors import InputError
from lipreg.fields.resample import check_overlap
from lipreg.geometry import Grid, Volume
from lipreg.io.atomic import staged_file, staged_folder
from lipreg.io.dicom.derived import slice_names, write_ct, write_dose
from lipreg.io.dicom.objects import check_reference
from lipreg.io.dicom.rtstruct import write_rtstruct
from lipreg.io.dicom.series import Series
from lipreg.io.images import ImageLike, image_suffix, read_volume, write_volume
from lipreg.io.paths import PathLike, as_path, suffix_of
from lipreg.io.sources import dicom_source, read_reference
from lipreg.io.structures import Structure

type Form = Literal["memory", "image", "object", "series"]


@dataclass(frozen=True, eq=False)
class Target:
    """An "object" is one DICOM file and a "series" a folder. Both belong to the `reference`."""

    side: str
    grid: Grid
    form: Form
    output: PathLike
    inputs: Sequence[PathLike]
    reference: Series | None = None

    @classmethod
    def of(
        cls,
        result: Result,
        side: str,
        like: ImageLike | None,
        output: PathLike | None,
        inputs: Sequence[PathLike],
    ) -> "Target":
        grid, form = result.grid_of(side), _form(output, like)
        if form in ("memory", "image"):
            if like is not None:
                grid = read_volume(like, name="reference image").grid
                check_overlap(grid, result.grid_of(side), "the reference image", side)
            elif grid.matches(EVERYWHERE):
                raise InputError(
                    f"this registration does not tell the {side} image's grid: give like (--like)"
                )
            return cls(side, grid, form, output or "", inputs)
        if like is None:
            raise InputError(
                f"a DICOM output needs its patient: give the {side} series as like (--like)"
            )
        reference = read_reference(like, "reference image")
        check_reference(reference)
        result.check_reference(reference.grid, side, "the reference image")
        return cls(side, reference.grid, form, output or "", [*inputs, *reference.files], reference)

    @contextmanager
    def image_writer(
        self, image: Volume, series: Series | None, result: Result
    ) -> Iterator[Callable[[Volume], None]]:
        """Refuse what this `image` cannot become, then yield the call that writes it carried."""
        modality = series.modality if series else None
        inputs = [*self.inputs, *(series.files if series else ())]
        if modality == "RTDOSE":
            result.check_drawn_on(image.grid.provenance, OTHER_SIDE[self.side], "the dose")
        if self.form == "memory":
            yield lambda carried: None
        elif (reference := self.reference) is None:
            with staged_file(self.output, inputs=inputs) as stage:
                yield lambda carried: write_volume(stage, carried)
        elif self.form == "object":
            if series is None or modality != "RTDOSE":
                raise InputError(
                    "only an RTDOSE, structures or a label map can become a .dcm file; for a CT, "
                    "name a folder"
                )
            how = dose_transform([result])
            with staged_file(self.output, inputs=inputs) as stage:
                yield lambda carried: write_dose(stage, carried, reference, [series], how)
        else:
            offset = 0 if modality == "CT" else None if modality else hounsfield_offset(image)
            if offset is None:
                raise InputError(
                    "only a CT can be written as a series; name a .dcm or an image file"
                )
            if os.path.isdir(as_path(self.output)) and os.listdir(as_path(self.output)):
                raise InputError(f"cannot write a series to {self.output}: it is not empty")
            with staged_folder(self.output, slice_names(self.grid.shape[0])) as stage:
                yield lambda hu: write_ct(stage, Volume(hu.array - offset, hu.grid), reference)

    @contextmanager
    def structure_writer(self) -> Iterator[Callable[[Sequence[Structure], Volume], None]]:
        """The same for structures, which come with their label map."""
        if self.form == "series":
            raise InputError("structures are written to a .dcm or an image file, not to a folder")
        if self.form == "memory":
            yield lambda structures, labels: None
            return
        with staged_file(self.output, inputs=self.inputs) as stage:
            if (reference := self.reference) is None:
                yield lambda structures, labels: write_volume(stage, labels)
            else:
                yield lambda structures, labels: write_rtstruct(
                    stage, structures, reference, "carried contours"
                )


def dose_transform(results: Sequence[Result]) -> str:
    """DICOM's word for what was done to a dose."""
    if not results:
        return "NONE"
    return "RIGID" if all(r.summary["method"] == "rigid" for r in results) else "NON_RIGID"


def _form(output: PathLike | None, like: ImageLike | None) -> Form:
    if output is None:
        return "memory"
    if suffix_of(output, [".dcm"]):
        return "object"
    is_folder = os.fspath(output).endswith(("/", os.sep)) or os.path.isdir(as_path(output))
    if (is_folder or not as_path(output).suffix) and dicom_source(like, "reference image"):
        return "series"
    image_suffix(output)
    return "image"
