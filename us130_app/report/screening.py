"""Screening in words. A vote shows that a clinic's sums differ from the others', and never who is at fault."""

from typing import Any

from aggregators.errors import printable
from aggregators.pipeline.screening import SMALL_CLINIC_ROWS
from us130_app.evidence.findings import RunLog, Screened
from us130_app.report.verdicts import counted, named

_CODING = "whether its outcome is coded the same way round as elsewhere"
#: By cause: what the judges found, and what to check.
_CAUSES = {
    "harm": (
        "found that they would fit their own patients better without {who}",
        f"{_CODING}, the units of its columns, and its software",
    ),
    "labels": (
        "found that the outcomes at {who} do not follow the risks that hold elsewhere",
        f"{_CODING}, and whether each outcome stands in its own patient's row",
    ),
    "size": (
        "found that they would fit their own patients better without {who}, which claims over ten times the rows of "
        "a typical clinic",
        f"its number of rows, and {_CODING}",
    ),
}


def _finding(suspect: dict[str, Any], who: str) -> str:
    when = f"In round {suspect['round']}"
    if suspect["cause"] == "loss":
        return (
            f"{when}, the loss that {who} sent did not fit its own gradients, which takes no judges to see. "
            "Check its software, and whether its rows changed during the run."
        )
    found, check = _CAUSES[suspect["cause"]]
    votes = f"{suspect['votes']} of {counted(suspect['judges'], 'judge')} (other clinics)"
    return f"{when}, {votes} {found.format(who=who)}. Check {check}; its patients may also truly differ."


def _consequence(suspect: dict[str, Any], screening: dict[str, Any], run: RunLog) -> str:
    if suspect["small"]:
        return f"It stays in the model, since a clinic with under {SMALL_CLINIC_ROWS} rows is never dropped on a vote."
    if screening["mode"] != "drop":
        return "It is still in the model; the option screen=drop would set it aside."
    sentences = ["It was set aside from that round on, but its test rows still count in figures across all clinics."]
    if run["best_round"] and run["best_round"] < suspect["round"]:
        sentences.append(f"But early stopping kept the model of round {run['best_round']}, which it had a part in.")
    if screening["rates"]:
        sentences.append("Its counts are still in the rates of codes, which were learned before; run again without it.")
    return " ".join(sentences)


def findings(run: RunLog) -> list[str]:
    """A paragraph for each suspect."""
    if not (screening := run.get("screening")):
        return []
    lines = []
    for suspect in screening["suspects"]:
        who = "this clinic" if suspect["clinic"] == screening["own_id"] else printable(suspect["clinic"], 60)
        lines.append(f"Screening: {_finding(suspect, who)} {_consequence(suspect, screening, run)}")
    return lines


def suspects_by_fold(saved: Screened, folds: list[list[str]]) -> list[str]:
    """Each fold's run screens by itself. A note for each that named other clinics than the saved model's run did."""
    return [
        f"in the run without fold {number}, screening named {named(suspects, 'clinic') or 'no clinic'}"
        for number, suspects in enumerate(folds, 1)
        if set(suspects) != set(saved["suspects"])
    ]


def method(run: RunLog) -> list[str]:
    """For the paragraph on methods."""
    if not (screening := run.get("screening")):
        return []
    suspects = screening["suspects"]
    sentence = f"The clinics screened each other's statistics by vote, which named {len(suspects) or 'none'} of them"
    dropped = sum(screening["mode"] == "drop" and not suspect["small"] for suspect in suspects)
    return [sentence + (f" and set aside {dropped or 'none'}." if suspects else ".")]
