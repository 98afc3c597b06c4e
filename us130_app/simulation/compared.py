"""What a comparison gives: its runs' figures, their differences, its plots, and the folder that holds them."""

from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from aggregators.errors import printable
from clients.errors import InputError
from clients.storage import csv_text, json_text
from us130_app.evidence.findings import Findings, terms_of
from us130_app.report import best, privacy, screening
from us130_app.report.answer import SYNTHETIC_NOTICE, answer, giveaway_warnings
from us130_app.report.rows import NARROW, folds_of
from us130_app.report.verdicts import judge, title
from us130_app.report.who_gains import chance_warning
from us130_app.simulation.folder import FOLDER_VERSION, RUNS_FILE, write_folder

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _names(run: Findings) -> dict[str, str]:
    attack = run["attack"]["kind"] if run["attack"] else "none"
    return {"model": run["model"], "aggregator": run["aggregator"], "attack": attack}


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """What `us130_app.compare` returns."""

    #: Each run under its first seed, with its figures under every seed.
    runs: list[Findings]
    #: A sentence for each run that failed, or was not tried.
    failures: list[str]
    #: The cohort table, for the report.
    cohort: dict[str, Any] | None = None

    def table(self) -> pd.DataFrame:
        """A line for each run and seed. Its figures are empty if the rows are too few to judge by.

        Under folds they are out of fold, and any test rows add the column `test_auroc`. Another kind of outcome has
        its own figures in the place of `auroc`, `auprc` and `brier`.
        """
        lead, *others = (figure.name for figure in terms_of(self.runs[0]).figures)
        lines = [
            {
                **_names(run),
                "seed": seed["seed"],
                lead: seed["federated"],
                **seed["others"],
                f"local_{lead}": np.mean(list(seed["local"].values())) if seed["local"] else None,
                f"pooled_{lead}": seed["pooled"],
                **seed["cost"],
                **({f"test_{lead}": seed["tested"]} if "tested" in seed else {}),
            }
            for run in self.runs
            for seed in run["seeds"]
        ]
        table, figures = pd.DataFrame(lines), [lead, *others, f"local_{lead}", f"pooled_{lead}"]
        table[figures] = np.nan if self.runs[0]["too_few_rows"] else table[figures].astype(float)
        return table

    def differences(self) -> pd.DataFrame:
        """Each later run's leading figure less the first's, with the paired 95% interval and a verdict.

        With several seeds, that is the mean difference, and the interval includes the spread over seeds. A run that
        failed under some seed has empty figures; if it is the first, the next stands in for it, as `against` shows.
        """
        first = next((run for run in self.runs if run["standing"]), self.runs[0])
        lines = []
        for run in self.runs:
            if run is not first:
                gap = run["standing"]["versus_first"] if run["standing"] else None
                figures = (gap["value"], gap["low"], gap["high"]) if gap else (np.nan,) * 3
                verdict = judge(gap) if gap or run["too_few_rows"] else "failed under some seed"
                lines.append([*_names(run).values(), title(first), *figures, verdict])
        return pd.DataFrame(lines, columns=[*_names(first), "against", "difference", "low", "high", "verdict"])

    def plot(self, kind: str = "course") -> "Figure":
        """All runs in one picture: `course` over the rounds, `models` with their baselines, or each clinic's `gain`."""
        from us130_app.report.plots import OF_SEVERAL, draw

        if kind not in OF_SEVERAL:
            raise InputError(
                f"a comparison has no plot '{printable(kind, 40)}'; choose from {', '.join(OF_SEVERAL)}, "
                "or plot one run's result from simulate"
            )
        return draw(kind, self.runs)

    def remarks(self) -> list[str]:
        """What a reader of the figures must know."""
        first = self.runs[0]
        return [
            *self.failures,
            *(f"{title(run)}: {line}" for run in self.runs for line in screening.findings(run)),
            *(f"{title(run)}: {line}" for run in self.runs for line in privacy.remarks(run["privacy"])),
            *(
                f"Warning for {title(run)}: {chance_warning(run['at_chance'])}."
                for run in self.runs
                if run["at_chance"]
            ),
            *giveaway_warnings(first),
            *([f"The runs are compared out of fold, on {folds} folds. {NARROW}"] if (folds := folds_of(first)) else []),
            *filter(None, [first["folds_advice"]]),
            *([first["leak"]] if first["leak"] else []),
            *([SYNTHETIC_NOTICE] if first["data"]["synthetic"] else []),
        ]

    def _shown(self) -> tuple[str, pd.DataFrame, list[str]]:
        question, text = next(iter(answer(self.runs).items()))
        table = self.differences() if len(self.runs) > 1 else self.table()
        return f"{question} {text}", table.round(4), [*best.caveats(self.runs), *self.remarks()]

    def __repr__(self) -> str:
        opening, table, lines = self._shown()
        return "\n".join([opening, table.to_string(na_rep="-", index=False), *lines])

    def _repr_html_(self) -> str:
        opening, table, lines = self._shown()
        notes = "".join(f"<div>{escape(line)}</div>" for line in lines)
        return f"<b>{escape(opening)}</b>{table.to_html(na_rep='-', index=False)}{notes}"

    def save(self, folder: str | Path) -> Path:
        """Writes report.html, report.json and runs.csv, in place of any earlier run there. Returns the first."""
        from us130_app.report.page import render

        out, data = Path(folder), self.runs[0]["data"]
        content = {"format_version": FOLDER_VERSION, "data": data, "answer": answer(self.runs)}
        texts = {
            "report.json": json_text(content | {"failed_runs": self.failures, "runs": self.runs}),
            RUNS_FILE: csv_text(self.table().assign(**({"data": "synthetic data"} if data["synthetic"] else {}))),
            "report.html": render(self.runs, self.failures, cohort=self.cohort),
        }
        write_folder(out, texts)
        return out / "report.html"
