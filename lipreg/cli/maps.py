"""`lipreg maps`."""

import argparse
from typing import Any


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("maps", help="ventilation, strain and parametric response maps")
    add = parser.add_argument
    add("transform", help="a saved transform, or the output folder of `lipreg register`")
    add("-o", "--output", required=True, metavar="OUT", help="the output folder")
    add("--fixed", help="the fixed CT, for the density and parametric response maps")
    add("--moving", help="the moving CT, likewise")
    add("--labels", help="regions of the fixed image, a row each (default: the lungs)")
    add("--inhale", default="auto", help="fixed, moving, or auto (default): the larger lungs")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    from lipreg.api.maps import maps

    options = {name: getattr(arguments, name) for name in ("fixed", "moving", "labels", "inhale")}
    found = maps(arguments.transform, **options)
    found.save(arguments.output)
    line = "{region}: {fixed_ml:.0f} ml to {moving_ml:.0f} ml, ventilation {ventilation:.3f}"
    print(*(line.format(**row) for row in found.table), sep="\n")
    print(f"inhale is the {found.table[0]['inhale']} image")
    print(f"{', '.join(found.volumes)} and regions.csv written to {arguments.output}")
