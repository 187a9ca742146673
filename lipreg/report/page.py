"""Fill the templates. Pages extend `base.html`, and every value is escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

_TEMPLATES = Environment(
    loader=PackageLoader("lipreg.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **values: Any) -> str:
    """The text of a file in `templates/`, filled with `values`."""
    return _TEMPLATES.get_template(template).render(values)
