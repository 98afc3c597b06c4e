"""The answer, as cards of one or two sentences. Each verdict is drawn from an interval; none is given without one."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from aggregators.errors import printable
from clients.targets.terms import Figure
from us130_app.evidence.analysis import ERROR_GAP
from us130_app.evidence.findings import Findings, Metrics, target_of, terms_of
from us130_app.report import worst_served
from us130_app.report.best import QUESTION, which_is_best
from us130_app.report.rows import judged_on
from us130_app.report.verdicts import BETTER, UNCLEAR, WORSE, counted, enumerated, judge, span, yes_or_no
from us130_app.report.who_gains import who_gains

SYNTHETIC_NOTICE = "SYNTHETIC DATA: these patients are made up, and the figures say nothing about real ones."
_CANNOT = "This cannot be told: "


def giveaway_warnings(run: Metrics) -> list[str]:
    return [f"POSSIBLE LEAK: {sentence}" for sentence in run["giveaways"]]


def _against_local(runs: Sequence[Findings], figure: str, style: str) -> tuple[list[str], str, str]:
    """On all test rows: each run's verdict, and the figures of the global models and of the local ones."""
    verdicts = [judge(run["differences"].get("local_mean", {}).get(figure), figure) for run in runs]
    ours, theirs = (
        span([run["compared"].get(who, {}).get(figure) for run in runs], style) for who in ("federated", "local_mean")
    )
    return verdicts, ours, theirs


def _better(runs: Sequence[Findings]) -> list[str]:
    sentences = who_gains(runs)
    if not any(run["mean_gain"]["federated"] for run in runs):
        # This is another question than who gains, but it is the only one that these rows can answer.
        lead = terms_of(runs[0]).lead
        verdicts, ours, theirs = _against_local(runs, lead.name, ".3f")
        words = {BETTER: ", clearly better", WORSE: ", clearly worse", UNCLEAR: ", with no clear difference"}
        verdict = words.get(verdicts[0], "") if len(set(verdicts)) == 1 else ""
        sentences.append(
            f"On {judged_on(runs[0]).all_rows} together, the global model has {lead.title} {ours} against the local "
            f"models' {theirs}{verdict}."
        )
    return sentences


def gap_between_groups(run: Metrics) -> Figure:
    if target_of(run).has_classes:
        return Figure("recall_gap", "gap in recall", style=".1%")
    error = terms_of(run).error
    return Figure(ERROR_GAP, f"gap in {error.title}", style=error.style)


def compared_figures(run: Metrics) -> list[Figure]:
    """Those of the table on all rows."""
    shares = (10, 20) if target_of(run).has_classes else ()
    caught = [Figure(f"caught_top_{share}", f"caught in the top {share}%", style=".1%") for share in shares]
    return [*terms_of(run).figures, *caught, gap_between_groups(run)]


def _fairer(runs: Sequence[Findings]) -> list[str]:
    features, compared = runs[0]["task"]["groups"], runs[0]["compared_by"]
    if not features:
        return [f"{_CANNOT}the task names no groups."]
    too_small = Counter(group["feature"] for group in runs[0]["groups"] if group["suppressed"])
    omitted = [counted(too_small[feature], "group") + f" of {feature}" for feature in compared if too_small[feature]]
    uncompared = [feature for feature in features if feature not in compared]
    aims = [f"to compare by {enumerated(uncompared, 'or')}"] if uncompared else []
    aims += [f"to include {enumerated(omitted)}"] if omitted else []
    limit = f"{judged_on(runs[0]).rows} are too few {', or '.join(aims)}."
    if not compared:
        return [f"{_CANNOT}the {limit}"]
    gap = gap_between_groups(runs[0])
    verdicts, ours, theirs = _against_local(runs, gap.name, gap.style.replace(".1%", ".0%"))
    figures = f"the {gap.title} between groups of {enumerated(compared)} is {ours}, against the local models' {theirs}"
    return [f"{yes_or_no(verdicts, runs)}: {figures}.", *([f"The {limit}"] if aims else [])]


def seed_spread(run: Findings) -> dict[str, float | None] | None:
    """The standard deviation of the leading figure over seeds; for local models, the mean of each clinic's."""
    seeds = run["seeds"]
    if len(seeds) < 2 or run["too_few_rows"]:
        return None
    clinics = [name for name in seeds[0]["local"] if all(name in seed["local"] for seed in seeds)]
    local = [np.std([seed["local"][name] for seed in seeds], ddof=1) for name in clinics]
    pooled = [value for seed in seeds if (value := seed["pooled"]) is not None]
    return {
        "local_mean": float(np.mean(local)) if local else None,
        "federated": float(np.std([seed["federated"] for seed in seeds], ddof=1)),
        "pooled": float(np.std(pooled, ddof=1)) if len(pooled) > 1 else None,
    }


def _local_range(runs: Sequence[Findings]) -> list[str]:
    """Of the run whose local models lie furthest apart."""
    lead = terms_of(runs[0]).lead
    by_run = [{name: own[lead.name] or 0.0 for name, own in run["local"].items()} for run in runs]
    widths = [float(np.ptp(list(values.values()))) if len(values) > 1 else -1 for values in by_run]
    if widths[widest := int(np.argmax(widths))] < 0:
        return []
    worst = min(by_run[widest], key=by_run[widest].__getitem__)
    flaw = runs[widest]["flawed_local"].get(worst)
    note = f"; the worst is that of {printable(worst, 60)}, which {flaw}" if flaw else ""
    return [f"The clinics' own models differ by up to {widths[widest]:.3f} in {lead.title}{note}."]


def _stable(runs: Sequence[Findings]) -> list[str]:
    repeated = [(run, spread) for run in runs if (spread := seed_spread(run))]
    if not repeated:
        return ["One seed cannot tell; us130 compare --seeds 3 can.", *_local_range(runs)]
    seeds = span([len(run["seeds"]) for run, _ in repeated], "d")
    ours, theirs = (span([spread[who] for _, spread in repeated], ".4f") for who in ("federated", "local_mean"))
    title = terms_of(runs[0]).lead.title
    sentence = f"Over {seeds} seeds, {title} has a standard deviation of {ours} for the global model"
    sentences = [sentence + (f" and {theirs} for a local one." if theirs else ".")]
    if runs[0]["seeds_keep_clinics"]:
        sentences.append("The clinics keep their rows, so that is only the luck of training.")
    return sentences


def _useful(runs: Sequence[Findings]) -> list[str]:
    verdicts, ours, theirs = _against_local(runs, "caught_top_10", ".1%")
    figures = f"the top tenth by risk holds {ours} of {runs[0]['task']['event']}s, against the local models' {theirs}"
    return [f"{yes_or_no(verdicts, runs)}: {figures}."]


def _against_the_clinics_own(runs: Sequence[Findings]) -> dict[str, str]:
    cards = {"Better?": _better, "Fairer?": _fairer, "More stable?": _stable}
    if target_of(runs[0]).has_classes:
        cards["More useful?"] = _useful
    if runs[0]["too_few_rows"]:
        return dict.fromkeys(cards, f"{_CANNOT}{judged_on(runs[0]).no_verdict}.")
    if not any(run["local"] for run in runs):
        unanswered = dict.fromkeys(cards, f"{_CANNOT}there are no local models to compare with.")
        return unanswered | {"More stable?": " ".join(_stable(runs))}
    return {question: " ".join(card(runs)) for question, card in cards.items()}


def answer(runs: Sequence[Findings]) -> dict[str, str]:
    """By question: which run is best, whether the global models beat the clinics' own, and whom they serve worst.

    The first is left out if there are no rivals, and the last if there are no groups to compare.
    """
    best = which_is_best(runs)
    worst = None if runs[0]["too_few_rows"] else worst_served.worst_served(runs, runs[0]["task"]["event"])
    answers = {QUESTION: best, **_against_the_clinics_own(runs), worst_served.QUESTION: worst}
    return {question: text for question, text in answers.items() if text}
