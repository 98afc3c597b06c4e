"""The answer in plain sentences. Each claim is drawn from an interval; none is made without one."""

from typing import Any

import numpy as np

from us130_app.report.analysis import NO_VERDICT

Findings = dict[str, Any]
SYNTHETIC_NOTICE = "SYNTHETIC DATA: these patients are made up, and the figures say nothing about real ones."
UNCLEAR = "no clear difference"
#: Differences below this are rounding, even where their interval misses zero.
_NEGLIGIBLE = 5e-5
_LOWER_IS_BETTER = ("brier", "recall_gap")


def title(run: Findings) -> str:
    return f"{run['model']} ({run['aggregator']})"


def group_titles(run: Findings) -> str:
    *others, last = run["task"]["groups"] or [""]
    return f"{', '.join(others)} and {last}" if others else str(last)


def judge(interval: dict[str, float] | None, figure: str = "auroc") -> str:
    if interval is None or interval["low"] <= 0 <= interval["high"] or abs(interval["value"]) < _NEGLIGIBLE:
        return UNCLEAR
    return "better" if (interval["value"] > 0) != (figure in _LOWER_IS_BETTER) else "worse"


def _difference(run: Findings, rival: str, figure: str) -> dict[str, float] | None:
    found: dict[str, float] | None = run["differences"].get(rival, {}).get(figure)
    return found


def _span(values: list[float], style: str) -> str:
    low, high = format(min(values), style), format(max(values), style)
    return low if low == high else f"{low} to {high}"


def _names(chosen: list[Findings], runs: list[Findings]) -> str:
    if len(chosen) == len(runs):
        return "" if len(runs) == 1 else " for both models" if len(runs) == 2 else f" for all {len(runs)} models"
    repeated = len({run["model"] for run in runs}) < len(runs)
    *others, last = (title(run) if repeated else run["model"] for run in chosen)
    return f" for {', '.join(others)} and {last}" if others else f" for {last}"


def _claims(runs: list[Findings], rival: str, figure: str, wording: dict[str, str], style: str) -> list[str]:
    """One sentence for each verdict that occurs, with the figures of the runs that it is true of."""
    sentences, words = [], {"groups": group_titles(runs[0]), "event": runs[0]["task"]["event"]}
    for verdict, phrase in wording.items():
        intervals = [(run, _difference(run, rival, figure)) for run in runs]
        if chosen := [run for run, interval in intervals if interval and judge(interval, figure) == verdict]:
            ours, theirs = (
                _span([run["compared"][who][figure] for run in chosen], style) for who in ("federated", rival)
            )
            sentences.append(phrase.format(names=_names(chosen, runs), ours=ours, theirs=theirs, **words))
    return sentences


def _better(runs: list[Findings]) -> list[str]:
    figures = "{names} (AUROC {ours} against {theirs})."
    own = "the average clinic's own" if len(runs[0]["local"]) > 1 else "the clinic's own"
    local = {
        "better": f"Yes: the global model ranks patients better than {own}" + figures,
        UNCLEAR: f"There is no clear difference between the global model and {own}" + figures,
        "worse": f"No: the global model ranks patients worse than {own}" + figures,
    }
    brier = {
        "worse": "Its probabilities are less accurate than the local models'{names} (Brier {ours} against {theirs})."
    }
    pooled = {
        UNCLEAR: "Against pooling all rows in one place, there is no clear difference{names}.",
        "better": "It is ahead of the pooled model" + figures,
        "worse": "It falls short of the pooled model" + figures,
    }
    return (
        _claims(runs, "local_mean", "auroc", local, ".3f")
        + _claims(runs, "local_mean", "brier", brier, ".4f")
        + _claims(runs, "pooled", "auroc", pooled, ".4f")
    )


def _fairer(runs: list[Findings]) -> list[str]:
    figures = "{names} ({ours} against {theirs})."
    wording = {
        "better": "The gap in recall between groups of {groups} is narrower than the local models'" + figures,
        UNCLEAR: "There is no clear difference in the gap in recall between groups of {groups}" + figures,
        "worse": "The gap in recall between groups of {groups} is wider than the local models'" + figures,
    }
    sentences = _claims(runs, "local_mean", "recall_gap", wording, ".0%")
    gains = [judge(clinic["gain"]) for run in runs for clinic in run["clinics"] if clinic["gain"]]
    if len(gains) > 1:
        unit = "clinics" if len(runs) == 1 else "pairs of a clinic and a model"
        sentences.append(
            f"Of {len(gains)} {unit}, {gains.count('better')} clearly gain by joining "
            f"and {gains.count('worse')} clearly lose."
        )
    return sentences


def seed_spread(run: Findings) -> dict[str, float] | None:
    """The standard deviation of AUROC over seeds; for local models, the mean of each clinic's."""
    seeds = run.get("seeds", [])
    if len(seeds) < 2 or run["too_few_rows"]:
        return None
    clinics = [name for name in seeds[0]["local"] if all(name in seed["local"] for seed in seeds)]
    spread = {who: float(np.std([seed[who] for seed in seeds], ddof=1)) for who in ("federated", "pooled")}
    return spread | {
        "local_mean": float(np.mean([np.std([s["local"][name] for s in seeds], ddof=1) for name in clinics]))
    }


def seeds_keep_clinics(run: Findings) -> bool:
    return run["data"]["partition"] in ("files", "site", "round-robin")


def _stable(runs: list[Findings]) -> list[str]:
    sentences = []
    if spreads := [spread for run in runs if (spread := seed_spread(run))]:
        ours, theirs = (_span([spread[who] for spread in spreads], ".4f") for who in ("federated", "local_mean"))
        seeds = max(len(run["seeds"]) for run in runs)
        sentences.append(
            f"Over {seeds} seeds, AUROC has a standard deviation of {ours} for the global model "
            f"and {theirs} for a local one."
        )
        if seeds_keep_clinics(runs[0]):
            sentences.append("The clinics keep their rows under every seed, so this is only the luck of training.")
    else:
        if ranges := [np.ptp([own["auroc"] for own in run["local"].values()]) for run in runs if len(run["local"]) > 1]:
            sentences.append(
                f"From the best clinic's own model to the worst's, AUROC differs by {_span(ranges, '.3f')}; "
                "the global model is the same for all."
            )
        sentences.append("One seed cannot show how much a rerun would differ; --seeds compares several.")
    if rejected := sum(item["rounds"] for run in runs for item in run["set_aside"]):
        sentences.append(f"{rejected} payloads were set aside.")
    return sentences


def _useful(runs: list[Findings]) -> list[str]:
    start = "The top tenth by risk holds {ours} of {event}s{names}: "
    wording = {
        "better": start + "more than the local models' {theirs}.",
        UNCLEAR: start + "no clear difference from the local models' {theirs}.",
        "worse": start + "fewer than the local models' {theirs}.",
    }
    return _claims(runs, "local_mean", "caught_top_10", wording, ".1%")


def answer(runs: list[Findings]) -> dict[str, str]:
    parts = {"Better?": _better, "Fairer?": _fairer, "More stable?": _stable, "More useful?": _useful}
    if runs[0]["too_few_rows"]:
        return dict.fromkeys(parts, f"This cannot be told: {NO_VERDICT}.")
    fallback = "This cannot be told: there are no local models to compare with, or no groups large enough."
    return {question: " ".join(part(runs)) or fallback for question, part in parts.items()}
