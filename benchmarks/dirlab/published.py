"""Published facts about the 20 DIR-Lab cases, and published results on them."""

from typing import NamedTuple

SLICE_MM = 2.5
REQUEST_URL = (
    "https://med.emory.edu/departments/radiation-oncology/research-laboratories/"
    "deformable-image-registration"
)


class Facts(NamedTuple):
    pixels: int
    slices: int
    pixel_mm: float
    initial_tre: float
    ptvreg_snapped: float


# Castillo et al. 2009 and 2013; pTVreg's figures are from its repository, visva89/pTVreg.
FACTS = {
    "4dct1": Facts(256, 94, 0.97, 3.89, 0.77),
    "4dct2": Facts(256, 112, 1.16, 4.34, 0.75),
    "4dct3": Facts(256, 104, 1.15, 6.94, 0.93),
    "4dct4": Facts(256, 99, 1.13, 9.83, 1.26),
    "4dct5": Facts(256, 106, 1.10, 7.48, 1.07),
    "4dct6": Facts(512, 128, 0.97, 10.89, 0.83),
    "4dct7": Facts(512, 136, 0.97, 11.03, 0.80),
    "4dct8": Facts(512, 128, 0.97, 14.99, 1.01),
    "4dct9": Facts(512, 128, 0.97, 7.92, 0.91),
    "4dct10": Facts(512, 120, 0.97, 7.30, 0.84),
    "copd1": Facts(512, 121, 0.625, 26.33, 0.71),
    "copd2": Facts(512, 102, 0.645, 21.79, 1.91),
    "copd3": Facts(512, 126, 0.652, 12.64, 0.77),
    "copd4": Facts(512, 126, 0.590, 29.58, 0.67),
    "copd5": Facts(512, 131, 0.647, 30.08, 0.71),
    "copd6": Facts(512, 119, 0.633, 28.46, 0.66),
    "copd7": Facts(512, 112, 0.625, 21.60, 0.75),
    "copd8": Facts(512, 115, 0.586, 26.46, 0.78),
    "copd9": Facts(512, 116, 0.664, 14.86, 0.64),
    "copd10": Facts(512, 135, 0.742, 21.81, 0.85),
}

# Table 1 of "Beyond Uniformity": snapped TRE, its SD and the folding ratio, for 4DCT 1 to 10.
TABLE_1 = {
    "siren": [
        (0.87, 0.95, 2.43e-3), (0.76, 0.92, 3.46e-3), (1.03, 1.04, 4.63e-3), (1.46, 1.33, 4.96e-3),
        (1.22, 1.41, 4.01e-3), (1.20, 1.06, 1.93e-3), (9.39, 10.48, 5.07e-3), (1.22, 1.26, 2.65e-3),
        (21.69, 15.52, 7.21e-3), (3.45, 6.93, 3.68e-3),
    ],
    "lipschitz-siren": [
        (0.78, 0.93, 2.13e-3), (0.79, 0.92, 3.54e-3), (0.98, 1.07, 4.84e-3), (1.42, 1.33, 4.50e-3),
        (1.48, 1.58, 3.64e-3), (1.26, 1.08, 1.92e-3), (1.41, 1.09, 1.80e-3), (1.52, 1.27, 2.45e-3),
        (1.30, 1.01, 9.90e-4), (1.34, 1.17, 1.63e-3),
    ],
    "nodeo": [
        (1.20, 1.69, 6.61e-7), (2.13, 3.61, 2.94e-5), (2.60, 3.87, 1.08e-4), (4.72, 5.14, 4.82e-5),
        (4.37, 5.96, 2.77e-5), (7.95, 8.43, 7.54e-7), (8.57, 9.52, 2.22e-5),
        (12.55, 11.10, 5.63e-5), (4.78, 4.79, 2.65e-6), (4.96, 6.41, 5.00e-5),
    ],
}  # fmt: skip
