"""The typed figures about a field. They need no torch, so a cohort's driver can use them."""

from typing import TypedDict


class VolumeChange(TypedDict):
    det_j_min: float
    det_j_max: float
    folding_ratio: float
    log_det_j_sd: float


class LandmarkErrors(TypedDict, total=False):
    tre_before: float
    tre: float
    tre_sd: float
    tre_max: float
    tre_snapped: float
    tre_snapped_sd: float
