"""What `us130 describe` does."""

from pathlib import Path

from clients.storage import csv_text, json_text, replace_files, restore
from us130_app.cli.scenario import Scenario, introduce
from us130_app.cli.terminal import say
from us130_app.report.answer import SYNTHETIC_NOTICE
from us130_app.report.cohort import as_frame
from us130_app.report.sheets import render_sheet, replaceable
from us130_app.simulation.describing import cohort_table
from us130_app.simulation.folder import require_writable

_FORMAT_VERSION = 1
#: How each file begins, which tells it from someone's own file of that name.
_OPENINGS = {
    "cohort.csv": rb"feature,level,clinic,",
    "cohort.json": rb'\{\s*"format_version"',
    "cohort.html": rb"(?s)<!doctype html>.*<title>The cohort<",
}


def describe(scenario: Scenario, seed: int, secure: bool, out: Path) -> None:
    require_writable(out)
    restore(out)
    replaceable(out, _OPENINGS, scenario.data)
    federation = scenario.reader()(seed)
    cohort, data = cohort_table(federation, secure), federation.describe()
    introduce(federation)
    # The rows that were left out, and the notes on a clinic's cells, have counts that may be small.
    about = {name: value for name, value in data.items() if name not in ("rows_left_out", "notes")}
    table, synthetic = as_frame(cohort), data["synthetic"]
    if synthetic:
        table["data"] = "synthetic data"
    page = render_sheet(
        "describe.html", cohort=cohort, data=about, notes=[], synthetic=synthetic, credit=data["task"]["credit"]
    )
    content = json_text({"format_version": _FORMAT_VERSION, "data": about, **cohort})
    texts = dict(zip(_OPENINGS, (csv_text(table), content, page), strict=True))
    replace_files(out, texts, lambda: replaceable(out, _OPENINGS, scenario.data))
    say(cohort["summary"], f"{table['count'].isna().sum():,} of {len(table):,} counts are hidden.")
    if synthetic:
        say(SYNTHETIC_NOTICE)
    say(f"Table: {out / 'cohort.csv'}", f"Page: {out / 'cohort.html'}")
