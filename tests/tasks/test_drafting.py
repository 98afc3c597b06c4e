"""What `new-task` makes of an ordinary clinical table, and what it says of it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from clients import Category, InputError, Number
from clients.tasks.task_file import read_task
from us130_app import load, partition, simulate
from us130_app.data.drafting.draft import Choices, draft_task

ROWS = 640


class Draft:
    def __init__(self, out):
        self.task = read_task(Path("task.toml"))
        self.features = {feature.column: feature for feature in self.task.features}
        self.lines = [line for line in out.splitlines() if ": " in line and not line.startswith(" ")]

    def said_of(self, column):
        """The remarks that name the column before their colon."""
        heads = (line.partition(": ")[0].removeprefix("Left out ").split(", ") for line in self.lines)
        return " ".join(line for line, head in zip(self.lines, heads, strict=True) if column in head)

    def values(self, column):
        """The column as a run reads it: numbers, or levels."""
        feature, values = self.features[column], load("ward.csv", task=self.task).cohort.feature(column)
        return values if isinstance(feature, Number) else np.array(feature.levels)[values.astype(int)]


@pytest.fixture
def draft(us130, ward):
    """Drafts the ward's table with these columns added or replaced."""

    def drafted(columns, *flags, table=ward, **saved_as):
        table.assign(**columns).to_csv("ward.csv", index=False, **saved_as)
        Path("task.toml").unlink(missing_ok=True)
        code, out, errors = us130("new-task", "--data", "ward.csv", "--outcome", "sepsis", *flags)
        if code:
            raise InputError(errors)
        return Draft(out)

    return drafted


def cycled(*values):
    return np.resize(np.array(values, object), ROWS)


def with_cells(column, *cells):
    return [*cells, *column[len(cells) :]]


def auroc(task):
    clinics = partition(load("ward.csv", task=task))
    return roc_auc_score(clinics.test.labels, simulate(clinics, "logistic-exact", baselines=False).scored.probabilities)


@pytest.mark.parametrize("stray", [99999, 54321, -4000])
def test_a_stray_value_moves_neither_the_scale_nor_the_model(stray, draft, ward):
    clean = draft({})
    expected = auroc(clean.task)
    found = draft({"lactate": ward["lactate"].mask(ward.index.isin([3, 4]), stray)})
    lactate = found.features["lactate"]
    assert (lactate.centre, lactate.unit) == pytest.approx((ward["lactate"].mean(), ward["lactate"].std()), abs=0.06)
    assert "not recorded" in found.said_of("lactate")
    assert clean.said_of("lactate") == ""
    assert "54321" not in Path("task.toml").read_text(encoding="utf-8")
    # The clean sample's task, too, must withstand a stray value at another clinic.
    assert (auroc(found.task), auroc(clean.task)) == pytest.approx((expected, expected), abs=0.005)


def test_codes_count_as_not_recorded_but_a_doubtful_one_is_left_to_the_reader(draft, ward):
    coded = ward["age"].mask(ward.index % 3 == 0, 999).mask(ward.index % 7 == 0, 998)
    found = draft({"age": coded, "dose": ward["age"].where(ward.index % 2 == 0, 0)})
    np.testing.assert_array_equal(found.values("age"), coded.where(coded < 998))
    assert found.features["age"].centre == pytest.approx(62, abs=1)
    assert (found.values("dose") == 0).sum() == ROWS // 2
    assert "write missing = [0]" in found.said_of("dose")


def test_a_long_tail_and_a_second_unit_are_kept_and_pointed_out(draft, ward):
    troponin = np.random.default_rng(0).lognormal(0, 2, ROWS).round(2)
    height = np.where(ward.index % 5, 1.5 + ward["age"] / 200, 150 + ward["age"] / 2)
    found = draft({"troponin": troponin, "height": height})
    np.testing.assert_allclose([found.values("troponin"), found.values("height")], [troponin, height], rtol=1e-6)
    assert "logarithm" in found.said_of("troponin")
    assert "check that all have one unit" in found.said_of("height")


@pytest.mark.parametrize("names", [("NEUT%", "NEUT#"), ("CD4+", "CD4-"), ("BL.AA", "BL..AA")])
def test_columns_whose_names_differ_only_in_a_sign_are_two_features(names, draft, ward):
    columns = dict(zip(names, (ward["age"] + 0.5, ward["lactate"] * 3), strict=True))
    found = draft(columns)
    for name, values in columns.items():
        np.testing.assert_allclose(found.values(name), values, rtol=1e-6)
    assert list(draft(columns, "--features", names[1]).features) == [names[1]]


@pytest.mark.parametrize(
    "levels", [("None", "Mild", "Severe"), ("-", "+", "++"), ("None", "Mask"), ("None", ">8", ">7")]
)
def test_none_and_a_dash_are_levels_apart_from_empty_cells(levels, draft):
    cells = cycled(*reversed(levels), levels[1], "")
    found = draft({"x": cells})
    assert found.features["x"].levels[:-2] == levels
    assert found.values("x").tolist() == [cell or "not recorded" for cell in cells]
    assert f"'{levels[0]}' as a level" in found.said_of("x")


def test_beside_numbers_or_a_no_they_mean_not_recorded(draft, ward):
    found = draft(
        {"smoker": cycled("yes", "no", "None", "-", "no"), "age": with_cells(ward["age"], *["None", "-"] * 9)}
    )
    assert found.values("smoker")[:4].tolist() == ["yes", "no", "not recorded", "not recorded"]
    assert np.isnan(found.values("age")).sum() == 18
    assert "'None', which counts as an empty cell" in found.said_of("age")


def test_a_checkbox_is_a_yes_or_no_feature(draft):
    found = draft({"diabetes": cycled("Diabetes", "", ""), "copd": cycled("0", "")})
    assert found.values("diabetes")[:3].tolist() == ["Diabetes", "no", "no"]
    assert "checkbox" in found.said_of("diabetes")
    assert "the same value or none" in found.said_of("copd")


def test_values_that_are_merged_are_named(draft):
    found = draft(
        {"sex": cycled("F", "M", "Female", "Male", "F", "M", "m"), "smoker": cycled("Yes", "No", "Y", "No", "Yes")}
    )
    assert (set(found.values("sex")), set(found.values("smoker"))) == ({"F", "M"}, {"No", "Yes"})
    assert "F = Female" in found.said_of("sex")
    assert "differ only in case" in found.said_of("sex")
    assert "Yes = Y" in found.said_of("smoker")


def test_bounds_and_words_leave_a_measurement_a_measurement(draft, ward):
    found = draft({"age": with_cells(ward["age"], "> 89"), "lactate": with_cells(ward["lactate"], "<0.5", "pending")})
    np.testing.assert_array_equal([*found.values("age")[:1], *found.values("lactate")[:2]], [89, 0.5, np.nan])
    assert "< or >" in found.said_of("age")
    assert "(pending)" in found.said_of("lactate")


def test_slips_among_numbers_are_pointed_at_and_not_quoted(draft, ward):
    columns = {"lactate": with_cells(ward["lactate"], 1.5, "ask Dr Miller", *(f"{n}.1.1x" for n in range(9)))}
    assert "the cell in row 3 is not a number" in draft(columns).said_of("lactate")
    assert "Miller" not in Path("task.toml").read_text(encoding="utf-8")
    with pytest.raises(InputError, match="--features: column lactate: .* row 3"):
        draft(columns, "--features", "age,lactate")


@pytest.mark.parametrize(("separator", "mark"), [(",", "."), (";", ",")])
def test_the_rest_of_the_file_gives_the_decimal_mark(separator, mark, draft, ward):
    found = draft({"sodium": with_cells(ward["age"] + 80, f"139{mark}526")}, sep=separator, decimal=mark)
    assert (found.task.decimal, found.values("sodium")[0]) == (mark, pytest.approx(139.526))
    assert f'taken to be "{mark}"' in found.said_of("sodium")


def test_what_gives_the_outcome_away_is_left_out_unless_it_is_asked_for(draft, ward):
    ill = ward["sepsis"] == "yes"
    columns = {
        "coded": np.where(ill ^ (ward.index < 2), "A41", "other"),
        "day": ward["age"].where(ill),
        "shock": np.where(ill & (ward.index % 2 == 0), "yes", "no"),
    }
    found, asked = draft(columns), draft(columns, "--features", ",".join(columns))
    assert (found.features.keys() & columns.keys(), list(asked.features)) == (set(), list(columns))
    for name in columns:
        assert "recorded afterwards" in found.said_of(name)
        assert "recorded afterwards" in asked.said_of(name)


def test_what_may_be_recorded_later_is_kept_and_pointed_out(draft, ward):
    crp = np.random.default_rng(0).normal(2.0 * (ward["sepsis"] == "yes")).round(1)
    found = draft({"crp": crp, "discharge_weight": ward["age"] + 0.5})
    assert {"crp", "discharge_weight"} <= found.features.keys()
    assert "AUROC above" in found.said_of("crp")
    assert "a late record" in found.said_of("discharge_weight")


def test_ids_are_no_measurements_and_measurements_no_ids(draft):
    random = np.random.default_rng(0)
    ids = {"icustayid": 200_000 + random.permutation(90_000)[:ROWS], "bedid": random.integers(300, size=ROWS)}
    measured = {name: random.integers(15, 200, ROWS) for name in ("lipid", "opioid", "Body mass index")}
    found = draft(ids | measured | {"wardid": random.integers(12, size=ROWS)})
    assert all("looks like an id" in found.said_of(name) for name in ids)
    assert all(isinstance(found.features[name], Number) for name in measured)
    assert isinstance(found.features["wardid"], Category)
    assert "suggests codes" in found.said_of("wardid")
    assert found.task.row_id == "icustayid"


def test_dates_and_times_are_left_out_as_what_they_are(draft):
    days = 20240101 + np.arange(ROWS) % 7
    found = draft({"admitted": days, "at": [f"{row % 24}:{row % 60:02}" for row in range(ROWS)]})
    assert ("dates" in found.said_of("admitted"), "times of day" in found.said_of("at")) == (True, True)
    asked = draft({"admitted": days}, "--features", "admitted")
    assert load("ward.csv", task=asked.task).cohort.design().std() == pytest.approx(days.std() / 2)


def test_of_a_code_and_its_label_the_label_is_kept(draft, ward):
    columns = {"ward": pd.factorize(ward["ward"])[0], "ward.factor": ward["ward"], "town": ward["hospital"] + " town"}
    found = draft(columns, "--site", "hospital")
    assert found.features.keys() & columns.keys() == {"ward.factor"}
    assert "follows from hospital" in found.said_of("town")


def test_a_column_that_one_file_lacks_or_has_twice_is_left_out(us130, ward):
    Path("files").mkdir()
    ward[:300].drop(columns="lactate").to_csv("files/a.csv", index=False)
    ward[300:].assign(more=1).rename(columns={"more": "age"}).to_csv("files/b.csv", index=False)
    found = Draft(us130("new-task", "--data", "files", "--outcome", "sepsis")[1])
    assert "is not in a.csv" in found.said_of("lactate")
    assert "shares its name" in found.said_of("age")


@pytest.mark.parametrize(
    ("cells", "flags", "labels"),
    [
        (["+", "-", ""], [], [1, 0]),
        (["+", "-", ""], ["--positive", "-"], [0, 1]),
        (["None", "Mild", "Severe"], ["--positive", "Mild,Severe"], [0, 1, 1]),
        (["Yes", "Y", "No", "None"], ["--positive", "yes"], [1, 1, 0]),
    ],
)
def test_an_outcome_is_read_as_it_is_meant(cells, flags, labels, draft):
    found = load("ward.csv", task=draft({"sepsis": cycled(*cells)}, *flags).task).cohort.labels
    assert found.tolist() == np.resize(labels, len(found)).tolist()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (range(14), "14 different numbers, and so is not yes-or-no.*--kind count.*--positive.*cut-off"),
        (range(99), "99 different numbers.*To make it yes-or-no, add a column"),
        (["Sepsis", ""], "holds only Sepsis.*write no into it"),
    ],
)
def test_another_kind_of_outcome_is_refused_with_the_way_to_make_one(cells, message, draft):
    with pytest.raises(InputError, match=message):
        draft({"sepsis": cycled(*cells)})


CELLS = [
    "",
    "0",
    "1",
    "2.5",
    "1,234",
    "-9",
    "99999",
    "1e15",
    "1e-20",
    "<0.5",
    "None",
    "-",
    "+",
    "yes",
    "No",
    "Other",
    "x",
]


@given(st.lists(st.sampled_from(CELLS), min_size=1, max_size=7), st.integers(0, 9))
def test_every_column_is_a_feature_or_is_named(cells, others):
    column = np.resize(np.array(cells + [f"{n}.5" for n in range(others)], object), 60)
    table = pd.DataFrame({"x": column, "age": np.arange(60) % 13 + 0.5, "y": np.arange(60) % 17 < 8})
    task, remarks = draft_task(table, Choices("y"))
    assert (task.features[0].column == "x") != any(remark.startswith("Left out x: ") for remark in remarks)
    assert np.isfinite(load(table, task=task).cohort.design()).all()
