"""The table of each clinic on its own test patients."""

import numpy as np
import pandas as pd

from us130_app.evidence.by_clinic import figures_at_a_clinic
from us130_app.evidence.findings import AtClinic, ByClinic, Interval, terms_of
from us130_app.report.verdicts import judge


def as_table(found: ByClinic) -> pd.DataFrame:
    """One line for each clinic and version. A clinic with too few patients has empty cells, and says so."""
    names = figures_at_a_clinic(terms_of(found))

    def cells(name: str, figure: Interval | None) -> dict[str, float]:
        value, low, high = (figure["value"], figure["low"], figure["high"]) if figure else (np.nan,) * 3
        return {name: value, f"{name}_low": low, f"{name}_high": high}

    def line(at: AtClinic) -> dict[str, float | str]:
        gain = at["against_local"][names[0]]
        figures = {key: value for name in names for key, value in cells(name, at["intervals"][name]).items()}
        return {
            **figures,
            **cells("gain", gain),
            "verdict": "" if at["intervals"][names[0]] and not gain else judge(gain),
        }

    lines = {(name, version): line(at) for name, own in found["by_clinic"].items() for version, at in own.items()}
    return pd.DataFrame.from_dict(lines, orient="index").rename_axis(["clinic", "version"])
