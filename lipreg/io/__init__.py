"""Files and foreign conventions. What leaves this package is in LPS mm and `Grid`'s axis order."""
