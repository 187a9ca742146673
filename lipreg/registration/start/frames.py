"""Which way the patient lies in each scan, once the start is known."""

import numpy as np

from lipreg.fields.rigid import degrees_of, nearest_turn, rigid_part
from lipreg.geometry import AXIAL
from lipreg.registration.start.sketch import Sketch

# Breathing alone can look like a turn of this size, and the lattice holds it well.
SMALL_TURN_DEGREES = 12.0
# A header is believed unless the image is this much less steep along another axis.
HEADER_TRUSTED = 0.8
_ON_EACH_AXIS = [np.roll(AXIAL, shift, 0) for shift in (1, 2, 0)]


def patient_axes(fixed: Sketch, moving: Sketch, turn: np.ndarray) -> np.ndarray:
    """The fixed patient's axes, as `Volume.oriented` takes them. The first is the body's."""
    steepness = fixed.steepness() + np.abs(turn.T) ** 2 @ moving.steepness()
    # Either header may be the right one.
    moving_axis = np.abs(turn[2]).argmax()
    steepness[[2, moving_axis]] *= HEADER_TRUSTED
    if (axis := int(steepness.argmin())) == moving_axis != 2:
        return np.asarray(turn.T @ AXIAL)
    return _ON_EACH_AXIS[axis]


def pose_of(start: np.ndarray, centre: np.ndarray) -> np.ndarray | None:
    """The rigid motion that is taken out of the moving scan before the fit, if it is turned."""
    is_turned = degrees_of(nearest_turn(start)) > SMALL_TURN_DEGREES
    return rigid_part(start, centre) if is_turned else None
