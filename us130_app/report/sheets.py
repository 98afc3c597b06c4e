"""Pages that stand beside the report, and the folders that hold them: the leaderboard and the cohort table."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from aggregators.errors import printable
from clients.errors import InputError
from us130_app.report.verdicts import capitalized, counted, ends, enumerated, judge, named


def _number(value: float | None, style: str = ".3f") -> str:
    return "\u2013" if value is None else format(value, style)


def _curve_pictures(curves: dict[str, Any], synthetic: bool) -> list[tuple[str, str | None, list[str]]]:
    from us130_app.report.survival_plots import pictures  # matplotlib is slow to import, and most sheets have no plot

    return pictures(curves, synthetic)


def environment() -> Environment:
    """What the templates of every page have."""
    pages = Environment(
        loader=PackageLoader("us130_app.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    pages.filters.update(number=_number, capitalized=capitalized)
    pages.globals.update(counted=counted, ends=ends, enumerated=enumerated, judge=judge, named=named)
    pages.globals["curve_pictures"] = _curve_pictures
    return pages


def render_sheet(template: str, **values: Any) -> str:
    """`values` must hold `synthetic`, `credit` and `notes`, which every sheet shows."""
    return environment().get_template(template).render(**values)


def replaceable(out: Path, openings: Mapping[str, bytes], data: str | None) -> list[str]:
    """Those of a command's files that `out` holds already. Refuses a file that does not begin as the command's does."""
    if data and out.resolve() == Path(data).resolve():
        raise InputError("--out is the folder of the data, where its CSV file would pass for a clinic; choose another")
    present = [name for name in openings if (out / name).exists()]
    for name in present:
        with (out / name).open("rb") as file:
            if not re.match(openings[name], file.read(1000)):
                raise InputError(f"{printable(out / name)} is not from this command; move it, or choose another --out")
    return present
