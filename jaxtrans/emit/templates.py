"""Renders file skeletons."""

import functools

import jinja2


def render(package: str, path: str, **context: object) -> str:
    """The jinja2 template at `path` inside the installed `package`. A missing variable is an error."""
    return _environment(package).get_template(path).render(context)


@functools.cache
def _environment(package: str) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package, "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
