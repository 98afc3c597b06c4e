"""Two files that differ by one patient must give every other patient the same rows, side and clinic."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clients import US130, Category, InputError, Number, Task
from clients.tables.files import sources
from clients.tables.table import read_table
from clients.tasks.encoder import for_training
from tests.helpers import plan_for
from us130_app import load, partition, simulate
from us130_app.simulation.guarantee import require_a_guarantee

FEATURES = [
    Number("density", centre=1, unit=0.1),
    Number("age", centre=60, unit=15),
    Category("sex", ["männlich", "weiblich"]),
]
TASK = Task(FEATURES, "died", positive=["yes"], negative=["no"], patient="id", site="site", split="side")
COLUMNS = ["id", "site", "side", "density", "age", "sex", "died"]
#: The last is a byte of Windows-1252, in a file of UTF-8.
ODD = ["", "1,02", "1.015", "1,015", "950", "> 89", "many", "#REF!", "1e99", "yes", "test", "north", "NORTH", "\udce4"]


def ward(**columns):
    """Of its 60 rows, 18 have an id that divides by 5. With one more, that would no longer be about a fifth."""
    random = np.random.default_rng(0)
    ids = [*np.repeat(np.arange(1, 10) * 5, 2), *np.repeat(np.arange(21) * 5 + 1, 2)]
    table = {
        "id": ids,
        "site": np.array(["north", "south"])[np.array(ids) % 2],
        "side": np.where(np.array(ids) % 5 == 0, "test", "train"),
        "density": [f"1.{number:03}" for number in random.integers(1, 40, 60)],
        "age": random.integers(30, 90, 60),
        "sex": random.choice(["männlich", "weiblich"], 60),
        "died": random.choice(["yes", "no"], 60),
    }
    return pd.DataFrame(table).assign(**columns).astype(str)


def saved(table, path):
    path.write_bytes(table.to_csv(index=False, sep=";").encode(errors="surrogateescape"))
    return path


def with_rows(table, rows, place):
    return pd.concat([table[:place], pd.DataFrame(rows, columns=COLUMNS)[table.columns], table[place:]])


def parts(cohorts):
    """All that a release can depend on: by place, each patient's rows."""
    found = Counter()
    for place, cohort in cohorts.items():
        rows = np.column_stack([cohort.design(), cohort.labels])
        found.update((place, rows[cohort.patients == key].tobytes()) for key in np.unique(cohort.patients))
    return found


def in_the_tool(path, task):
    (source,), _ = sources(path, task.header)
    return for_training(read_table(source.rows(), source.name, task.header), task, private=True).cohort


def guaranteed(federation):
    plan = plan_for("logistic", task=federation.dataset.task, epsilon=1)
    return require_a_guarantee(federation, plan, None)


def in_a_simulation(path, task, *request):
    federation = guaranteed(partition(load(path, task=task), *request))
    return parts({name.lower(): rows for name, rows in federation.readable.items()} | {"test": federation.test})


def assert_one_patient_more(before, after, places=1):
    assert before.total() >= 30
    assert not before - after
    assert (after - before).total() <= places


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("neighbours") / "ward.csv"


@given(
    st.lists(st.lists(st.sampled_from(ODD), min_size=5, max_size=5), min_size=1, max_size=2),
    st.sampled_from(["yes", "maybe"]),
    st.integers(0, 60),
    st.sampled_from([{}, {"site": ""}, {"sex": "unknown"}, {"density": "1,015"}]),
)
def test_in_the_tool_no_cell_of_one_patient_reaches_another(file, rows, outcome, place, columns):
    table = ward(**columns)
    added = [["1000", site, "train", density, age, sex, outcome] for site, _, density, age, sex in rows]
    before, after = (
        parts({"": in_the_tool(saved(one, file), TASK)}) for one in (table, with_rows(table, added, place))
    )
    assert_one_patient_more(before, after)


REQUESTS = [(), *((3, scheme) for scheme in ("iid", "age", "size-skew", "label-skew", "round-robin"))]


@pytest.mark.parametrize("asked", REQUESTS, ids=str)
@settings(max_examples=6)
@given(
    st.sampled_from([(), ("side",), ("side", "id")]),
    st.sampled_from(["1,02", "1.015"]),
    st.sampled_from(["", "north", "NORTH"]),
    st.sampled_from(["1000", "1001"]),
    st.integers(0, 60),
)
def test_in_a_simulation_no_patient_moves_another(file, asked, dropped, density, site, key, place):
    task = replace(TASK, patient=None if "id" in dropped else "id")
    table = ward().drop(columns=list(dropped))
    more = with_rows(table, [[key, site, "train", density, "20", "weiblich", "yes"]], place)
    assert_one_patient_more(*(in_a_simulation(saved(one, file), task, *asked) for one in (table, more)))


@pytest.mark.filterwarnings("ignore:warning")
def test_a_simulation_trains_on_the_rows_that_were_read_one_by_one(file):
    table = with_rows(ward(), [["1001", "north", "train", "1,02", "20", "weiblich", "yes"]], 0)
    clinics = partition(load(saved(table, file), task=TASK))
    result = simulate(clinics, epsilon=1, rounds=1, baselines=False)
    assert all(rows.feature("density").max() < 1.05 for rows in result.federation.readable.values())


def test_a_copy_of_a_row_without_an_id_is_one_more_patient(file):
    task, table = Task([FEATURES[2]], "died"), ward()[["sex", "died"]]
    before, after = (in_a_simulation(saved(one, file), task, 2) for one in (table, pd.concat([table[7:8], table])))
    assert_one_patient_more(before, after)
    assert (before.total(), after.total()) == (60, 61)


def test_an_unreadable_cell_does_not_take_its_clinic_out_of_a_folder(tmp_path):
    task, table = replace(TASK, site=None), ward()
    saved(table[::2], tmp_path / "a.csv")
    saved(table[1::2], tmp_path / "b.csv")
    before = in_a_simulation(tmp_path, task)
    saved(with_rows(table[1::2], [["1001", "", "train", "many", "20", "", "no"]], 3), tmp_path / "b.csv")
    assert_one_patient_more(before, in_a_simulation(tmp_path, task))


def test_a_patient_of_the_test_data_takes_no_training_row_away(tmp_path):
    table = ward().drop(columns="side")
    train = load(saved(table[18:], tmp_path / "train.csv"), task=TASK)
    found = [
        parts(guaranteed(partition(train, test=load(saved(test, tmp_path / "test.csv"), task=TASK))).readable)
        for test in (table[:18], table[:19])
    ]
    assert found[0] == found[1]
    assert found[0].total() == 21


def looks_at_others_on_a_sign(rows):
    """Made-up rows do not show this, so no check beforehand can."""
    if (rows["age"] == 555).any():
        raise ValueError("too old")
    return {"twice": rows["age"] * (3 if (rows["age"] == 444).any() else 2)}


@pytest.mark.parametrize("age", ["444", "555"])
def test_derive_sees_one_patient_at_a_time(age, file):
    task, table = TASK.adding(Number("twice", centre=120, unit=30), derive=looks_at_others_on_a_sign), ward()
    before = in_the_tool(saved(table, file), task)
    after = in_the_tool(saved(with_rows(table, [["1001", "north", "train", "1", age, "", "no"]], 5), file), task)
    np.testing.assert_array_equal(before.feature("twice"), 2 * table["age"].astype(float))
    assert_one_patient_more(parts({"": before}), parts({"": after}))


def test_a_column_that_derive_needs_is_missed_by_the_header(file):
    task = TASK.adding(Number("bmi"), derive=lambda rows: rows["kg"] / 3, reads=[Number("kg", centre=80, unit=9)])
    with pytest.raises(InputError, match="has no column kg, which derive reads"):
        in_the_tool(saved(ward(), file), task)


@pytest.mark.parametrize("cells", [{"age": "[0-10)"}, {"patient_number": "7"}, {"readmitted": "yes"}], ids=str)
def test_one_cell_does_not_choose_among_the_columns_of_the_platforms_export(cells, frame, file):
    names = {"age": "age_age_group_bracket", "patient_nbr": "patient_id"}
    table = frame[:80].astype(str).rename(columns=names).assign(age="", patient_number="")
    table["patient_id"] = np.arange(80) // 2
    more = pd.concat([table, table[:1].assign(patient_id=999, **cells)])
    assert_one_patient_more(*(parts({"": in_the_tool(saved(one, file), US130)}) for one in (table, more)))


def test_a_clean_file_reads_as_it_does_without_epsilon(frame, file):
    plain = partition(load(saved(frame[:300], file)), 2)
    private = guaranteed(plain)
    assert parts({"": private.dataset.cohort}) == parts({"": plain.dataset.cohort})
    assert parts({"": private.test}) == parts({"": plain.test})
    assert private.test_notes == []


def test_what_cannot_be_done_row_by_row_is_refused_or_said(file):
    table = ward().drop(columns=["side", "site"])
    with pytest.raises(InputError, match=r"rows= took only the first rows of ward\.csv"):
        guaranteed(partition(load(saved(table, file), task=TASK, rows=50), 2))
    whole = partition(load(file, task=TASK, rows=60), 2)
    assert "changed after `partition`" in guaranteed(replace(whole, clinics=dict(whole.clinics))).test_notes[-1]
    assert "other test rows" in guaranteed(partition(load(file, task=replace(TASK, patient=None)), 2)).test_notes[-1]
    with pytest.raises(InputError, match="every row would be a test row; number the patients"):
        guaranteed(partition(load(saved(table.assign(id=table["id"] + "0"), file), task=TASK), 2))
