"""What a terminal or a notebook says under a run's table."""

import numpy as np
import pandas as pd

from aggregators.errors import printable
from aggregators.pipeline.screening import DROPPED
from clients.model.model import Model
from clients.run.plan import Plan
from clients.tasks.cohort import Cohort
from clients.tasks.derivation import leak_warning
from us130_app.data.dealing import SITES
from us130_app.data.partitions import HELD_OUT, Federation
from us130_app.evidence.analysis import can_judge
from us130_app.evidence.findings import Metrics
from us130_app.report import privacy, screening, worst_served
from us130_app.report.answer import SYNTHETIC_NOTICE, giveaway_warnings
from us130_app.report.rows import NARROW
from us130_app.report.verdicts import counted, named
from us130_app.report.who_gains import chance_warning, counts_in_words, who_gains

_FOLDS = "--folds 5 (in Python, partition(..., folds=5))"
_STANDS_IN = 0.25


def folds_advice(federation: Federation, plan: Plan) -> str | None:
    """Whether folds would answer the clinics that a single split leaves without an answer.

    None if there is no such clinic, or if the run has folds already or cannot have any.
    """
    if federation.folds or plan.privacy.epsilon is not None:
        return None
    tested = {name: federation.test.take(federation.test_homes == name) for name in federation.readable}
    if not (unanswered := [name for name, rows in tested.items() if not can_judge(rows)]):
        return None
    # Folds score the fifth that we would hold out too, but never the rows that the user set apart.
    is_ours = federation.test_source == HELD_OUT
    scored = {
        name: Cohort.joined([rows, tested[name]]) if is_ours else rows for name, rows in federation.readable.items()
    }
    helps = f"{_FOLDS} would help: it scores every {'' if is_ours else 'training '}patient once"
    if answered := [name for name in unanswered if can_judge(scored[name])]:
        return f"{helps}, so that {named(answered, 'more clinic')} would have patients enough for an answer."
    if not can_judge(federation.test) and can_judge(Cohort.joined(list(scored.values()))):
        return f"{helps}, which is enough to judge the models on all clinics together."
    return f"{_FOLDS} would score more patients, but still too few to answer {named(unanswered, 'clinic')}."


def site_effects_advice(federation: Federation, plan: Plan) -> list[str]:
    """Names the columns that mostly tell which hospital a row is from. Their effects then hold the hospitals' too."""
    clinics = list(federation.readable.values())
    if plan.contract.options.get("site_effects") is not False or federation.scheme not in (SITES, "files"):
        return []
    task, rows = federation.dataset.task, sum(map(len, clinics))
    if task.rates or not 1 < len(clinics) < rows:
        return []
    sizes = np.array([len(own) for own in clinics])
    means, squares = np.stack([(own.mean(axis=0), own.var(axis=0)) for own in map(Cohort.design, clinics)], axis=1)
    within, between = sizes @ squares, sizes @ (means - sizes @ means / rows) ** 2
    # Small clinics differ by chance. Omega squared takes that part off the share of the variance between them.
    by_chance = (len(clinics) - 1) * within / (rows - len(clinics))
    shares = (between - by_chance) / np.maximum(within + between, 1e-12)
    if not (names := [task.column_names[at] for at in np.argsort(-shares) if shares[at] >= _STANDS_IN]):
        return []
    others = f" and {counted(len(names) - 1, 'other column')}" if names[1:] else ""
    return [
        f"{printable(names[0], 120)}{others} may stand in for a hospital: a quarter or more of the variance lies "
        "between the clinics; with the option site_effects=true, each clinic gets an intercept of its own"
    ]


def _left_aside(metrics: Metrics, shares: pd.Series, sizes: pd.Series) -> list[str]:
    """The clinics that dropped out, were set aside, or got under half of a fair weight."""
    failed = {item["clinic"]: item["cause"] for item in metrics["failed_clinics"]}
    lines = [f"{clinic} dropped out: {cause}" for clinic, cause in failed.items()]
    lines += [
        f"{item['clinic']} was set aside in {item['rounds']} of {metrics['cost']['rounds']} rounds: {item['reason']}"
        for item in metrics["set_aside"]
        if item["clinic"] not in failed and item["reason"] != DROPPED
    ]
    fair, set_aside = np.minimum(sizes / sizes.sum(), 1 / len(sizes)), {item["clinic"] for item in metrics["set_aside"]}
    return lines + [
        f"{name} was weighed down to {shares[name]:.3f} on average: {metrics['weighting']}"
        for name in sizes.index
        if name in shares and name not in set_aside and shares[name] < fair[name] / 2
    ]


def remarks(metrics: Metrics, shares: pd.Series, federation: Federation, model: Model) -> list[str]:
    """`metrics` has the figures that the report judges by, and `shares` each clinic's mean weight."""
    lines = [SYNTHETIC_NOTICE] if model.synthetic else []
    if model.leaks:
        lines.append(leak_warning(model.leaks))
    lines += giveaway_warnings(metrics)
    if federation.folds:
        which = "The first lines are on the test rows, and all else is" if len(federation.test) else "The figures are"
        lines.append(f"{which} out of fold; the saved model was trained on all {federation.folds} folds. {NARROW}")
    lines += screening.findings(metrics) + _left_aside(metrics, shares, federation.table()["rows"])
    if metrics["at_chance"]:
        lines.append(f"Warning: {chance_warning(metrics['at_chance'])}.")
    if can_judge(federation.judged.rows):
        if gains := who_gains([metrics]):
            lines.append(" ".join(["Does joining help?", *gains, *counts_in_words(metrics)]))
        if worst := worst_served.worst_served([metrics], model.task.words.event):
            lines.append(worst)
    advice = [sentence] if (sentence := metrics["folds_advice"]) else []
    return lines + metrics["notes"] + advice + privacy.remarks(metrics["privacy"])
