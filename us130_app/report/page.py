"""The report as one HTML file that needs no network."""

from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from us130_app.report import answer, plots, privacy
from us130_app.report.analysis import VERSIONS


def _number(value: float | None, style: str = ".3f") -> str:
    return "\u2013" if value is None else format(value, style)


def _worst_clinic(run: answer.Findings) -> dict[str, Any] | None:
    known = [clinic for clinic in run["clinics"] if clinic["own_patients"]]
    return min(known, key=lambda clinic: clinic["own_patients"]["federated"], default=None)


def _environment() -> Environment:
    pages = Environment(
        loader=PackageLoader("us130_app.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    pages.filters["number"] = _number
    pages.globals.update(
        versions=VERSIONS,
        group_titles=answer.group_titles,
        title=answer.title,
        privacy_sentences=privacy.sentences,
        judge=answer.judge,
        seed_spread=answer.seed_spread,
        seeds_keep_clinics=answer.seeds_keep_clinics,
        worst_clinic=_worst_clinic,
        plot=plots.as_data_uri,
        clearest_odds_ratios=plots.clearest_odds_ratios,
    )
    return pages


def render(runs: list[answer.Findings], failures: Sequence[str] = (), **more: Any) -> str:
    """`more` may hold `answers` in place of the usual ones, and the `federation`'s own evaluation."""
    values = {"answers": answer.answer(runs), "federation": None, "task": runs[0]["task"]} | more
    return (
        _environment().get_template("report.html").render(runs=runs, data=runs[0]["data"], failures=failures, **values)
    )


def render_prediction(run: answer.Findings) -> str:
    return (
        _environment().get_template("prediction.html").render(runs=[run], run=run, data=run["data"], task=run["task"])
    )
