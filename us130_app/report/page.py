"""The report as one HTML file that needs no network."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import Environment

from us130_app.evidence.findings import VERSIONS, Drivers, Findings, target_of, terms_of
from us130_app.report import answer, best, charts, plots, privacy, rows, screening, verdicts, worst_served
from us130_app.report.methods import methods
from us130_app.report.odds_ratios import effects_of
from us130_app.report.sheets import environment
from us130_app.report.who_gains import chance_warning


def _environment(run: Mapping[str, Any]) -> Environment:
    """For the pages about runs on this one's task."""
    pages = environment()
    pages.globals.update(
        versions=VERSIONS,
        title=verdicts.title,
        short_titles=verdicts.short_titles,
        giveaway_warnings=answer.giveaway_warnings,
        screening_findings=screening.findings,
        tally=verdicts.tally,
        privacy_sentences=privacy.sentences,
        methods=methods,
        chance_warning=chance_warning,
        judged_on=rows.judged_on,
        folds_of=rows.folds_of,
        narrow=rows.NARROW,
        across_clinics=rows.across_clinics,
        worst_served=worst_served.QUESTION,
        by_attack=best.by_attack,
        pairs=lambda runs: dict.fromkeys((run["model"], run["aggregator"]) for run in runs),
        ranked=best.ranked,
        caveats=best.caveats,
        steady_course=charts.steady_course,
        steady_weights=charts.steady_weights,
        seed_spread=answer.seed_spread,
        plot=plots.as_data_uri,
        clearest_effects=plots.clearest_effects,
        effects_of=effects_of,
        compared_figures=answer.compared_figures,
        terms=terms_of(run),
        has_classes=target_of(run).has_classes,
    )
    return pages


def render(runs: Sequence[Findings], failures: Sequence[str] = (), **more: Any) -> str:
    """`more` may hold `answers` in place of the usual ones, and the `federation`'s own evaluation."""
    values = {"answers": answer.answer(runs), "federation": None, "task": runs[0]["task"]} | more
    return (
        _environment(runs[0])
        .get_template("report.html")
        .render(runs=runs, data=runs[0]["data"], failures=failures, **values)
    )


def render_prediction(model: str, summary: str, drivers: Drivers, synthetic: bool, too_few_rows: bool) -> str:
    """A prediction has no outcomes to judge by, so its page shows only what drives the model."""
    data = {"synthetic": synthetic}
    run = {
        "model": model,
        "aggregator": "global",
        "attack": None,
        "data": data,
        "too_few_rows": too_few_rows,
        **drivers,
    }
    page = _environment(run).get_template("prediction.html")
    return page.render(runs=[run], run=run, summary=summary, data=data, task=drivers["task"])


def render_private(run: Mapping[str, Any], lines: Sequence[str]) -> str:
    """For a clinic that has trained under `epsilon`, and so has no figures of its own to show."""
    template = _environment(run).get_template("private.html")
    return template.render(runs=[run], lines=lines, data=run["data"], task=run["task"])
