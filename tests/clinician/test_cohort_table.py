import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
from scipy.optimize import LinearConstraint, milp

from clients import Category, Number, Task
from clients.privacy.settings import Privacy
from clients.tasks.task_file import task_content
from us130_app import load, partition
from us130_app.evidence.suppression import hidden_cells
from us130_app.simulation import describing
from us130_app.simulation.describing import cohort_table
from us130_app.simulation.private_cohort import clipped, private_table

LEVELS = ["=a", "<b>", "rare", "never"]
FEATURES = [Number("age", centre=60, unit=10), Number("cells"), Number("stays", log=True), Category("kind", LEVELS)]
TASK = Task(FEATURES, "ill", patient="patient", site="site", split="part")


@pytest.fixture(scope="module")
def rows():
    random, site = np.random.default_rng(0), np.repeat(["north", "south", "west"], [900, 400, 150])
    count = len(site)
    columns = {
        "age": np.where(random.random(count) < 0.2, np.nan, random.integers(40, 80, count) + 9 * (site == "south")),
        "cells": random.integers(100_000, 400_000, count),
        "stays": random.poisson(1, count),
        "kind": random.choice(LEVELS[:3], count, p=[0.6, 0.37, 0.03]),
        "ill": (random.random(count) < 0.3).astype(int),
        "part": np.where(np.arange(count) // 2 % 7 == 0, "test", "train"),
    }
    return pd.DataFrame({"site": site, "patient": np.arange(count) // 2, **columns})


@pytest.fixture
def describe(us130, rows):
    def run(*flags, table=rows):
        table.to_csv("rows.csv", index=False)
        Path("task.toml").write_text(tomli_w.dumps(task_content(TASK)))
        return us130("describe", "--data", "rows.csv", "--task", "task.toml", "--out", "out", *flags)

    return run


@pytest.mark.parametrize("secure", [False, True])
def test_it_equals_pandas_on_the_pooled_rows(describe, rows, secure):
    assert describe(*["--secure"] if secure else [])[0] == 0
    train = rows[rows["part"] == "train"]
    parts = {"overall": train} | ({} if secure else dict(list(train.groupby("site"))))
    table = pd.read_csv("out/cohort.csv").set_index(["clinic", "feature", "level"]).sort_index()
    assert set(table.index.get_level_values("clinic")) == set(parts)
    for name, part in parts.items():
        own = table.loc[name]
        assert set(own["rows"]) == {len(part)}
        for column in ("age", "cells", "stays"):
            decimals = 2 - int(np.floor(np.log10(train[column].std())))
            expected = [part[column].count(), *part[column].agg(["mean", "std"]).round(decimals)]
            assert own.loc[(column, "recorded"), ["count", "mean", "sd"]].tolist() == pytest.approx(expected, rel=1e-9)
            quartiles = own.loc[(column, "recorded"), ["q1", "median", "q3"]].tolist()
            # The cells lie 250,000 of their units from their centre, where the bins are wide.
            assert quartiles == pytest.approx(
                part[column].quantile([0.25, 0.5, 0.75]).tolist(), rel=0.02 * (column == "cells")
            )
        assert own["count"]["age", "not recorded"] == part["age"].isna().sum()
        assert own["share"]["ill", "yes"] == pytest.approx(part["ill"].mean())
        shown, expected = own["count"]["kind"].dropna(), part["kind"].replace("=a", "'=a").value_counts()
        assert shown.to_dict() == expected[shown.index].to_dict()
        assert (shown >= 10).all()
    assert table["count"].isna().sum() == (0 if secure else 4)
    content = json.loads(Path("out/cohort.json").read_text())
    assert content["patients"] == [part["patient"].nunique() for part in parts.values()]
    page = Path("out/cohort.html").read_text(encoding="utf-8")
    assert ("&lt;b&gt;" in page, "south" in page + json.dumps(content)) == (True, not secure)


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("run --no-baselines", ""),
        ("run --no-baselines", "--secure --option min_cell=40"),
        ("compare --models logistic", ""),
    ],
)
def test_a_report_holds_the_same_table(describe, us130, command, flags, no_plots):
    describe(*flags.split())
    assert us130(*f"{command} {flags} --data rows.csv --task task.toml --rounds 1 --out run".split())[0] == 0
    table = re.search("(?s)<table>.*</table>", Path("out/cohort.html").read_text(encoding="utf-8"))[0]
    assert table in Path("run/report.html").read_text(encoding="utf-8")


def test_it_names_the_difference_that_is_there_and_none_among_alike_clinics(rows):
    data, train = load(rows, task=TASK), rows[rows["part"] == "train"]
    cohort = cohort_table(partition(data))
    notable = {one["column"]: one["difference"] for one in cohort["variables"] if one["difference"]["notable"]}
    gap = (train["age"][train["site"] == "south"].mean() - train["age"].mean()) / train["age"].std()
    shown = pytest.approx(gap, abs=0.01)  # it is worked out from the rounded means
    assert notable == {"age": {"value": shown, "clinic": "south", "level": "mean", "notable": True}}
    assert f"age (mean: {notable['age']['value']:+.2f} at south)" in cohort["summary"]
    alike = cohort_table(partition(data, 12, "round-robin"))
    assert max(abs(one["difference"]["value"]) for one in alike["variables"] if one["difference"]) > 0.2
    assert alike["summary"].startswith("No clinic")


def test_one_patient_with_many_rows_makes_no_clear_difference(rows):
    regular = rows.iloc[[-1] * 40].assign(stays=20, part="train")
    stays = cohort_table(partition(load(pd.concat([rows, regular]), task=TASK)))["variables"][3]["difference"]
    assert (stays["clinic"], stays["value"] > 1, stays["notable"]) == ("west", True, False)


def solved(counts, hidden, cell):
    """The least and the most that a count can be, for a reader who knows the totals and where zeros may be hidden."""
    levels, columns = counts.shape
    sums = np.vstack([np.kron(np.ones(levels), np.eye(columns)), np.kron(np.eye(levels), [-1] + [1] * (columns - 1))])
    totals = sums @ counts.ravel()
    least = 0 if hidden.all() else (counts.sum(axis=0) >= 10).astype(int)
    bounds = np.where(hidden, least, counts).ravel(), np.where(hidden, np.inf, counts).ravel()
    goal = np.eye(counts.size)[np.ravel_multi_index(cell, counts.shape)]
    problem = {"constraints": LinearConstraint(sums, totals, totals), "bounds": bounds, "integrality": 1}
    return round(milp(goal, **problem).fun), round(-milp(-goal, **problem).fun)


def test_no_small_count_can_be_solved_for_though_hiding_only_those_gives_many_away():
    random, given_away, kept = np.random.default_rng(0), 0, []
    for _ in range(60):
        clinics = random.choice([0, 1, 1, 2, 7, 9, 10, 11, 40, 300], (random.integers(2, 5), random.integers(1, 4)))
        clinics[0, clinics.sum(axis=0) == 0] = 1
        counts = np.column_stack([clinics.sum(axis=1), clinics])
        hidden, small = hidden_cells(counts), (counts > 0) & (counts < 10)
        assert hidden[small].all()
        assert small.any() or not hidden.any()
        kept += list(~hidden[counts >= 10])
        for cell in map(tuple, np.argwhere(small)):
            low, high = solved(counts, hidden, cell)
            assert low < high, (counts, cell)
            assert high >= 10 or not (clinics.max(axis=0) > 10).all(), (counts, cell)
        given_away += any(np.ptp(solved(counts, small, tuple(cell))) == 0 for cell in np.argwhere(small)[:1])
    assert given_away > 20
    assert np.mean(kept) > 0.3


def test_means_give_back_neither_a_few_patients_nor_a_hidden_count(rows):
    few = rows.assign(age=rows["age"].fillna(50), part=np.where(rows.index < 100, "test", "train"))
    few.loc[few.index[few["site"] == "west"][3:], "age"] = np.nan
    few.loc[200:202, "cells"] = np.nan
    _, age, cells, *_ = cohort_table(partition(load(few, task=TASK)))["variables"]
    assert [mean is None for mean in age["means"]] == [False, False, True, True]
    assert cells["levels"][0]["counts"][:2] == [None, None]
    assert cells["means"][0] == round(few["cells"][100:].mean(), -3)


@pytest.mark.parametrize(
    ("odd", "shown"),
    [
        ({"west": [7]}, [False, True, True, False]),
        ({"west": [1, 1, 1]}, [False, True, True, False]),
        ({"west": [1] * 10}, [True, True, True, True]),
        # The overall mean less north's and south's would be west's.
        ({"north": [1] * 50, "south": [2] * 30, "west": [7]}, [True, True, False, False]),
        ({"north": [1] * 50, "west": [7]}, [True, False, True, False]),
        ({"south": [1] * 5, "west": [1] * 5}, [True, True, False, False]),
    ],
)
def test_means_do_not_give_back_the_few_rows_that_differ_from_all_others(rows, odd, shown):
    table = rows.assign(stays=0)
    for site, values in odd.items():
        own = table.index[(table["site"] == site) & (table["part"] == "train")]
        table.loc[own[: len(values)], "stays"] = values
    clinics = partition(load(table, task=TASK))
    for secure in (False, True):
        stays = cohort_table(clinics, secure)["variables"][3]
        for figure in ("means", "deviations"):
            assert [value is not None for value in stays[figure]] == (shown[:1] if secure else shown)


def test_min_cell_merges_levels_and_joins_thin_bins_before_they_are_summed(describe, rows, monkeypatch):
    totals, tabulate = [], describing.tabulate
    monkeypatch.setattr(describing, "tabulate", lambda *given: totals.append(given[1]) or tabulate(*given))
    assert "kind: rare into =a" in describe("--secure", "--option", "min_cell=40")[1]
    train, table = rows[rows["part"] == "train"], pd.read_csv("out/cohort.csv").set_index(["feature", "level"])
    assert table["count"]["kind"].to_dict() == {
        "'=a + rare": sum(train["kind"] != "<b>"),
        "<b>": sum(train["kind"] == "<b>"),
    }
    assert table["median"]["age", "recorded"] == pytest.approx(train["age"].median(), abs=2)
    assert [
        three is None
        for three in cohort_table(partition(load(rows, task=TASK)), min_cell=40)["variables"][1]["quartiles"]
    ] == [False, False, False, True]
    assert min(sums[sums > 0].min() for name, sums in totals[0].items() if name.startswith(("hist", "counts"))) >= 40


def test_one_patient_moves_the_private_histogram_by_exactly_its_bound(rows):
    cohort = load(pd.concat([rows, rows.iloc[:60].assign(patient=-1)]), task=TASK).cohort
    whole, without = (clipped(part) for part in (cohort, cohort.take(slice(len(rows)))))
    assert np.linalg.norm(whole.total - without.total) == pytest.approx(whole.bound)


@pytest.mark.parametrize(("secure", "sources"), [(False, 3), (True, 3 / 2)])
def test_the_private_table_has_the_noise_that_epsilon_asks_for(rows, secure, sources):
    clinics, privacy = partition(load(rows, task=TASK)), Privacy(secure, epsilon=3)
    first = rows[rows["part"] == "train"].groupby("patient").head(1)
    truth = [
        *np.bincount(first["ill"]),
        sum(first["kind"] == "=a"),
        sum(first["kind"] == "<b>"),
        first["age"].isna().sum(),
    ]
    errors = []
    for _ in range(12):
        ill, age, _, _, kind = private_table(clinics, privacy)["variables"]
        errors += list(
            np.subtract([line["counts"][0] for line in (*ill["levels"], *kind["levels"][:2], age["levels"][1])], truth)
        )
    # Five histograms, and rho 0.18507. Sixty draws miss these bounds less than once in 100,000 runs.
    assert 0.6 < np.sqrt(np.mean(np.square(errors)) / (5 * sources / (2 * 0.18507))) < 1.45


def test_under_epsilon_the_files_hold_quartiles_and_no_exact_count(describe, rows):
    code, said, _ = describe("--secure", "--epsilon", 8)
    assert (code, "epsilon 8 and delta 1e-06 for each patient" in said) == (0, True)
    content, train = json.loads(Path("out/cohort.json").read_text()), rows[rows["part"] == "train"]
    assert not [name for name, value in content["data"].items() if type(value) is int and name != "clinics"]
    assert f"{len(train):,}" not in Path("out/cohort.html").read_text(encoding="utf-8").partition("</style>")[2]
    _, age, cells, _, kind = content["variables"]
    expected = train.groupby("patient").head(1)["age"].quantile([0.25, 0.5, 0.75]).tolist()
    assert age["quartiles"] == [pytest.approx(expected, abs=6)]
    assert (cells["quartiles"], len(kind["levels"])) == ([None], 6)
    assert pd.read_csv("out/cohort.csv")["mean"].isna().all()


def test_a_site_named_overall_is_told_from_the_overall_column(describe, rows):
    assert describe(table=rows.replace({"site": {"south": "overall", "west": "overall (clinic)"}}))[0] == 0
    table, train = pd.read_csv("out/cohort.csv"), rows[rows["part"] == "train"]
    assert not table.duplicated(["feature", "level", "clinic"]).any()
    sizes = train["site"].value_counts()
    assert table.groupby("clinic")["rows"].first().to_dict() == {
        "overall": len(train),
        "north": sizes["north"],
        "overall (clinic) (clinic)": sizes["south"],
        "overall (clinic)": sizes["west"],
    }


def test_what_cannot_be_done_is_refused_with_the_reason(describe, rows):
    assert "3 clinics" in describe("--secure", "--clinics", 2)[2]
    code, _, errors = describe("--option", "min_cel=10")
    assert (code, "only the option min_cell" in errors, Path("out").exists()) == (2, True, False)
    Path("out").mkdir()
    Path("out/cohort.csv").write_text("my own cohort")
    assert "is not from this command" in describe()[2]
    Path("out/cohort.csv").unlink()
    assert [describe("--clinics", count, "--partition", "iid")[0] for count in (2, 1)] == [0, 0]
