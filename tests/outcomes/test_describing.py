"""The cohort table and the curves of outcomes that are not yes or no."""

import numpy as np
import pytest
from scipy.stats import CensoredData, ecdf

from tests.outcomes.rows import task_of
from us130_app import load, partition
from us130_app.simulation.describing import cohort_table


def described(table, kind, secure=False):
    """The table, and the rows that it describes."""
    federation = partition(load(table, task=task_of(kind)))
    trained = np.concatenate([rows.encounters for rows in federation.clinics.values()]).astype(int)
    return cohort_table(federation, secure), table.iloc[trained - 1]


def kaplan_meier(rows, times):
    return ecdf(CensoredData.right_censored(rows.days, rows.died == 0)).sf.evaluate(times)


@pytest.mark.parametrize(("kind", "column"), [("continuous", "weight"), ("count", "visits")])
def test_a_numeric_outcome_is_described_as_pandas_would(hospitals, kind, column):
    cohort, rows = described(hospitals, kind)
    outcome, parts = cohort["variables"][0], [rows, *(rows[rows.hospital == name] for name in cohort["columns"][1:])]
    assert cohort["rows"] == [len(part) for part in parts]
    assert outcome["means"] == pytest.approx([part[column].mean() for part in parts], rel=2e-3)
    assert outcome["deviations"] == pytest.approx([part[column].std() for part in parts], rel=3e-3)
    assert [three[1] for three in outcome["quartiles"]] == pytest.approx([p[column].median() for p in parts], rel=5e-3)
    assert "curves" not in cohort


@pytest.mark.parametrize("secure", [False, True])
def test_curves_are_kaplan_and_meiers_if_rows_are_lost_only_at_the_dots(hospitals, secure):
    days = hospitals.days.where(hospitals.died == 1, 50 * np.ceil(hospitals.days / 50))
    cohort, rows = described(hospitals.assign(days=days), "survival", secure)
    lines = {name: shares for panel in cohort["curves"]["panels"].values() for name, shares in panel.items()}
    expected = {"overall": rows} | {f"sex: {sex}": part for sex, part in rows.groupby("sex")}
    expected |= {} if secure else dict(list(rows.groupby("hospital")))
    assert lines.keys() == expected.keys()
    for name, part in expected.items():
        times = [time for time in cohort["curves"]["times"] if (part.days - part.died / 2 >= time).sum() >= 10]
        assert lines[name] == pytest.approx(kaplan_meier(part, times), abs=5.1e-4), name


def test_a_curve_stays_close_if_rows_are_lost_between_the_dots(hospitals):
    cohort, rows = described(hospitals, "survival")
    shares = cohort["curves"]["panels"]["By clinic"]["overall"][:12]
    assert shares == pytest.approx(kaplan_meier(rows, cohort["curves"]["times"][:12]), abs=0.006)


def test_a_clinic_with_few_events_has_no_curve(hospitals):
    died = hospitals.died.mask(hospitals.hospital == "d", hospitals.groupby("hospital").cumcount() < 9).astype(int)
    clinics = described(hospitals.assign(died=died), "survival")[0]["curves"]["panels"]["By clinic"]
    assert clinics["d"] is None
    assert clinics["a"]


def test_describe_refuses_noise_and_merging_for_other_outcomes(us130, hospitals):
    hospitals.to_csv("rows.csv", index=False)
    us130(
        *[
            "new-task",
            "--data",
            "rows.csv",
            "--outcome",
            "weight",
            "--kind",
            "continuous",
            "--site",
            "hospital",
            "--out",
            "t.toml",
        ]
    )
    for flag, value, name in (("--epsilon", "1", "epsilon"), ("--option", "min_cell=10", "min_cell")):
        code, _, errors = us130("describe", "--task", "t.toml", "--data", "rows.csv", flag, value, "--out", "cohort")
        assert code != 0
        assert f"{name}: works only for a yes-or-no outcome" in errors
