"""The answer in plain sentences. Each claim is drawn from an interval; none is made without one."""

from collections.abc import Sequence

import numpy as np

from us130_app.report.analysis import NO_VERDICT
from us130_app.report.findings import Findings
from us130_app.report.verdicts import BETTER, UNCLEAR, WORSE, enumerated, for_runs, judge, span
from us130_app.report.who_gains import who_gains, whose_risks_suffer

SYNTHETIC_NOTICE = "SYNTHETIC DATA: these patients are made up, and the figures say nothing about real ones."


def _claims(runs: Sequence[Findings], rival: str, figure: str, wording: dict[str, str], style: str) -> list[str]:
    """On all test rows: one sentence for each verdict that occurs, with the figures of the runs that it is true of."""
    sentences, words = [], {"groups": enumerated(runs[0]["task"]["groups"]), "event": runs[0]["task"]["event"]}
    for verdict, phrase in wording.items():
        if chosen := [run for run in runs if judge(run["differences"].get(rival, {}).get(figure), figure) == verdict]:
            ours, theirs = (
                span([run["compared"][who][figure] for run in chosen], style) for who in ("federated", rival)
            )
            sentences.append(phrase.format(names=for_runs(chosen, runs), ours=ours, theirs=theirs, **words))
    return sentences


def _better(runs: Sequence[Findings]) -> list[str]:
    figures = "{names} (AUROC {ours} against {theirs})."
    sentences = who_gains(runs)
    if not any(run["mean_gain"]["federated"] for run in runs):
        # This is another question than who gains, but it is the only one that these rows can answer.
        start = "On all test rows together, the global model ranks "
        local = {
            BETTER: start + "better than the average local one" + figures,
            UNCLEAR: start + "neither clearly better nor worse than the average local one" + figures,
            WORSE: start + "worse than the average local one" + figures,
        }
        sentences += _claims(runs, "local_mean", "auroc", local, ".3f")
    pooled = {
        UNCLEAR: "Against pooling all rows in one place, there is no clear difference{names}.",
        BETTER: "It is ahead of the pooled model" + figures,
        WORSE: "It falls short of the pooled model" + figures,
    }
    return sentences + _claims(runs, "pooled", "auroc", pooled, ".4f")


def _fairer(runs: Sequence[Findings]) -> list[str]:
    figures = "{names} ({ours} against {theirs})."
    wording = {
        BETTER: "The gap in recall between groups of {groups} is narrower than the local models'" + figures,
        UNCLEAR: "There is no clear difference in the gap in recall between groups of {groups}" + figures,
        WORSE: "The gap in recall between groups of {groups} is wider than the local models'" + figures,
    }
    return _claims(runs, "local_mean", "recall_gap", wording, ".0%") + whose_risks_suffer(runs)


def seed_spread(run: Findings) -> dict[str, float] | None:
    """The standard deviation of AUROC over seeds; for local models, the mean of each clinic's."""
    seeds = run["seeds"]
    if len(seeds) < 2 or run["too_few_rows"]:
        return None
    clinics = [name for name in seeds[0]["local"] if all(name in seed["local"] for seed in seeds)]
    return {
        "local_mean": float(np.mean([np.std([seed["local"][name] for seed in seeds], ddof=1) for name in clinics])),
        "federated": float(np.std([seed["federated"] for seed in seeds], ddof=1)),
        "pooled": float(np.std([seed["pooled"] for seed in seeds], ddof=1)),
    }


def seeds_keep_clinics(run: Findings) -> bool:
    return run["data"]["partition"] in ("files", "site", "round-robin")


def _local_range(run: Findings) -> float:
    return float(np.ptp(np.array([own["auroc"] for own in run["local"].values()], float)))


def _stable(runs: Sequence[Findings]) -> list[str]:
    sentences = []
    if spreads := [spread for run in runs if (spread := seed_spread(run))]:
        ours, theirs = (span([spread[who] for spread in spreads], ".4f") for who in ("federated", "local_mean"))
        seeds = max(len(run["seeds"]) for run in runs)
        sentences.append(
            f"Over {seeds} seeds, AUROC has a standard deviation of {ours} for the global model "
            f"and {theirs} for a local one."
        )
        if seeds_keep_clinics(runs[0]):
            sentences.append("The clinics keep their rows under every seed, so this is only the luck of training.")
    else:
        if ranges := [_local_range(run) for run in runs if len(run["local"]) > 1]:
            sentences.append(
                f"From the best clinic's own model to the worst's, AUROC differs by {span(ranges, '.3f')}; "
                "the global model is the same for all."
            )
        sentences.append("One seed cannot show how much a rerun would differ; --seeds compares several.")
    if rejected := sum(item["rounds"] for run in runs for item in run["set_aside"]):
        sentences.append(f"{rejected} payloads were set aside.")
    return sentences


def _useful(runs: Sequence[Findings]) -> list[str]:
    start = "The top tenth by risk holds {ours} of {event}s{names}: "
    wording = {
        BETTER: start + "more than the local models' {theirs}.",
        UNCLEAR: start + "no clear difference from the local models' {theirs}.",
        WORSE: start + "fewer than the local models' {theirs}.",
    }
    return _claims(runs, "local_mean", "caught_top_10", wording, ".1%")


def answer(runs: Sequence[Findings]) -> dict[str, str]:
    parts = {"Better?": _better, "Fairer?": _fairer, "More stable?": _stable, "More useful?": _useful}
    if runs[0]["too_few_rows"]:
        return dict.fromkeys(parts, f"This cannot be told: {NO_VERDICT}.")
    fallback = "This cannot be told: there are no local models to compare with, or no groups large enough."
    return {question: " ".join(part(runs)) or fallback for question, part in parts.items()}
