"""Five public tables of several hospitals each, from `new-task` to `predict`, against scikit-learn's pooled fit."""

import os
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from us130_app import load, partition

#: A run of all 186 hospitals of eICU takes half a minute.
MOST_SITES = 26
#: By table: the flags of `new-task`, and what must be among the features and what must not.
TABLES = {
    "heart": ("--outcome disease --site hospital", "age chol thal", "flamby_split"),
    "lung": ("--outcome status --positive 2 --site inst", "age ph.ecog meal.cal", "rownames"),
    "covican": (
        "--outcome copd --site redcap_data_access_group --patient record_id",
        "age dm.factor underlying_disease_hemato___6.factor",
        "dm copd.factor d_birth redcap_data_access_group.factor",
    ),
    "opt": ("--outcome Preg.ended...37.wk --site Clinic", "BL.AA BL..AA OAA1 Hisp", "PID GA.at.outcome"),
    "eicu_demo": (
        "--outcome hospitaldischargestatus --positive Expired --site hospitalid --patient uniquepid",
        "age apacheadmissiondx",
        "unitdischargestatus unitdischargelocation hospitaldischargelocation wardid patienthealthsystemstayid",
    ),
}


def path_of(name):
    variable = "HEART_DATA" if name == "heart" else "TABLES_DATA"
    if not os.environ.get(variable):
        pytest.skip(f"needs the table {name}: set {variable}")
    return os.environ[variable] if name == "heart" else f"{os.environ[variable]}/{name}.csv"


def text_of(cells):
    return cells.str.strip().str.removesuffix(".0").replace(".", "")


def design_by_pandas(table, features):
    """The task file's meaning, as docs/own-task.md gives it."""
    columns = []
    for name, feature in features.items():
        cells = text_of(table[name])
        if "levels" in feature:
            columns += [cells == level for level in feature["levels"][1:]]
            columns += [cells == "", ~cells.isin(["", *feature["levels"]])]
        else:
            numbers = pd.to_numeric(cells.mask(cells.isin(feature["missing"])).str.lstrip("<> "))
            numbers = numbers.where(numbers.between(*feature["limits"]))
            columns.append(((numbers - feature["centre"]) / feature["unit"]).fillna(0))
            columns += [numbers.isna()] if feature.get("indicator") else []
    return np.column_stack(columns).astype(float)


@pytest.mark.parametrize("name", TABLES)
def test_a_drafted_table_is_fitted_by_its_own_sites_as_if_pooled(name, us130, no_plots):
    path, (flags, kept, left_out) = path_of(name), TABLES[name]
    assert us130("new-task", "--data", path, *flags.split())[0] == 0
    task = tomllib.loads(Path("task.toml").read_text(encoding="utf-8"))
    assert task["features"].keys() & {*kept.split(), *left_out.split()} == set(kept.split())

    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    table = table[table[task["site"]].isin(table[task["site"]].unique()[:MOST_SITES])].reset_index(drop=True)
    table.to_csv("rows.csv", index=False)
    for command in (
        "run --task task.toml --model logistic-exact --no-baselines --out run",
        "describe --task task.toml --out cohort",
        "predict --model run --out risks.csv",
    ):
        code, _, errors = us130(*command.split(), "--data", "rows.csv")
        assert code == 0, errors

    outcome, design = text_of(table[task["outcome"]["column"]]), design_by_pandas(table, task["features"])
    ids = table[task["row_id"]] if "row_id" in task else (table.index + 1).astype(str)
    held_out = ids.isin(partition(load("rows.csv", task="task.toml")).test.encounters)
    train = (outcome != "") & (table[task["site"]] != "") & ~held_out
    labels = outcome.isin(task["outcome"]["positive"])
    pooled = LogisticRegression(C=1, solver="newton-cholesky", tol=1e-12).fit(design[train], labels[train])
    coefficients = pd.read_csv("run/odds_ratios.csv")["coefficient"].fillna(0)
    np.testing.assert_allclose(coefficients, pooled.coef_[0], atol=1e-5)
    np.testing.assert_allclose(pd.read_csv("risks.csv")["probability"], pooled.predict_proba(design)[:, 1], atol=1e-5)
