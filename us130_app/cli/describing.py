"""What `us130 describe` does."""

from pathlib import Path
from typing import Any

from aggregators.errors import printable
from clients.errors import InputError
from clients.privacy.settings import MIN_CELL
from clients.run.options import parse_options
from clients.run.plan import Plan
from clients.run.spec import RunSpec
from clients.storage import csv_text, json_text, replace_files, restore
from us130_app.cli.scenario import Scenario, introduce
from us130_app.cli.terminal import say
from us130_app.report.answer import SYNTHETIC_NOTICE
from us130_app.report.cohort import as_frame
from us130_app.report.guarantee import weaker
from us130_app.report.sheets import render_sheet, replaceable
from us130_app.simulation.describing import cohort_table
from us130_app.simulation.folder import require_writable
from us130_app.simulation.guarantee import require_a_guarantee, shared_patients
from us130_app.simulation.private_cohort import private_table

_FORMAT_VERSION = 1
#: How each file begins, which tells it from someone's own file of that name.
_OPENINGS = {
    "cohort.csv": rb"feature,level,clinic,",
    "cohort.json": rb'\{\s*"format_version"',
    "cohort.html": rb"(?s)<!doctype html>.*<title>The cohort<",
}
#: All that the files say of the data under `epsilon`.
_WITHOUT_COUNTS = ("source", "synthetic", "task", "partition", "clinics", "real_clinics", "site_column")


def _privacy_of(options: list[str], **settings: Any) -> RunSpec:
    spec = RunSpec(options=parse_options(options), **settings)
    if others := sorted(spec.options.keys() - {MIN_CELL}):
        raise InputError(f"option {printable(others[0], 60)}: describe has only the option {MIN_CELL}; leave it out")
    return spec


def _guarantee(cohort: dict[str, Any], shared: dict[str, Any]) -> list[str]:
    """`shared` counts the patients at several clinics without noise, so only the terminal may have it."""
    unit = "patient" if cohort["knows_patients"] else "row"
    return [
        f"Differential privacy: epsilon {cohort['epsilon']:g} and delta {cohort['delta']:g} for each {unit} at one "
        "clinic. This table spends a whole budget, which adds to that of any other run on the same patients.",
        *weaker(cohort | {"unit": unit} | shared),
    ]


def describe(scenario: Scenario, out: Path, options: list[str], **settings: Any) -> None:
    spec = _privacy_of(options, **settings)
    privacy = spec.privacy
    privacy.require_fit(scenario.task.target)
    require_writable(out)
    restore(out)
    replaceable(out, _OPENINGS, scenario.data)
    federation, guarantee, said = scenario.reader()(spec.seed), [], []
    if privacy.epsilon is None:
        cohort = cohort_table(federation, privacy.secure, privacy.smallest_cell)
    else:
        plan = Plan.of(spec, scenario.task)
        federation = require_a_guarantee(federation, plan, attack=None)
        cohort = private_table(federation, privacy)
        guarantee, said = _guarantee(cohort, {}), _guarantee(cohort, shared_patients(federation, plan))
    data = federation.describe()
    introduce(federation)
    # The rows that were left out, and the notes on a clinic's cells, have counts that may be small.
    about = {name: value for name, value in data.items() if name not in ("rows_left_out", "notes")}
    if guarantee:
        about = {name: about[name] for name in _WITHOUT_COUNTS}
    table, synthetic = as_frame(cohort), data["synthetic"]
    if synthetic:
        table["data"] = "synthetic data"
    page = render_sheet(
        "describe.html",
        cohort=cohort,
        guarantee=guarantee,
        data=about,
        notes=[],
        synthetic=synthetic,
        credit=data["task"]["credit"],
    )
    content = json_text({"format_version": _FORMAT_VERSION, "data": about, **cohort})
    texts = dict(zip(_OPENINGS, (csv_text(table), content, page), strict=True))
    replace_files(out, texts, lambda: replaceable(out, _OPENINGS, scenario.data))
    say(cohort["summary"], f"{table['count'].isna().sum():,} of {len(table):,} counts are hidden.")
    if merged := cohort.get("merged"):
        say(f"Merged under min_cell: {'; '.join(merged)}.")
    say(*said)
    if synthetic:
        say(SYNTHETIC_NOTICE)
    say(f"Table: {out / 'cohort.csv'}", f"Page: {out / 'cohort.html'}")
