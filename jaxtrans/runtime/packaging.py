"""Makes a saved folder a project that pip can build."""

from collections.abc import Mapping

from jaxtrans.emit.templates import render
from jaxtrans.runtime.records import Record

PROJECT_FILE = "pyproject.toml"


def project_file(records: Mapping[str, Record]) -> str | None:
    """For all the folder's programs that Python can import; None if it has none."""
    programs = {main: r.program for main, r in sorted(records.items()) if r.program and r.program.get("requirements")}
    if not programs:
        return None
    pure = [main for main in programs if main.endswith(".py")]
    return render(
        "jaxtrans.runtime",
        "pyproject.toml.jinja",
        name=next(iter(programs.values()))["name"].strip("_"),
        requirements=sorted({name for program in programs.values() for name in program["requirements"]}),
        files=sorted({name for main in pure for name in records[main].hashes} - {PROJECT_FILE}),
        is_compiled=len(pure) < len(programs),
    )
