"""A `Rate` before any run: how it is read, written down and suggested, and what its aggregator takes."""

import numpy as np
import pandas as pd
import pytest
import tomli_w

import us130_app
from aggregators.sums.rates import CodeRatesAggregator
from clients import US130, US130_RATES, Category, InputError, Number, Rate, Task
from clients.run.rates import counts_payload
from clients.tasks.task_file import read_task, task_content
from tests.helpers import column, plan_for
from us130_app.data.drafting.draft import Choices, draft_task

TASK = Task([Number("age", centre=60, unit=10), Rate("icd"), Rate("icd", "ward")], "died", patient="mrn")


def cells(codes, rate=Rate("icd", missing=[-9])):  # noqa: B008
    table = pd.DataFrame({"icd": codes, "age": 60, "died": np.arange(len(codes)) % 2})
    return us130_app.load(table, task=Task([rate, Number("age", centre=60)], "died")).cohort.values[:, 0]


def test_a_code_has_one_cell_however_it_was_saved():
    assert len(set(cells(["250", "250.0", "250,00", " 250 ", "'250", "0250", 250, 250.0]))) == 1
    assert len(set(cells(["I50.9", "i50.9", "I 50.9"]))) == 1
    assert len(set(cells(["250", "250.1", "250.01", "25", "V25"]))) == 5
    assert np.isnan(cells(["", "?", "NA", None, "-9", "-9.0"])).all()


def test_the_hash_that_saved_models_depend_on_stays():
    assert cells(["428", "I50.9"]).tolist() == [2789, 4496]


def test_a_pair_is_a_code_of_its_own():
    table = pd.DataFrame({"icd": ["1", "11", "1", "", ""], "ward": ["11", "1", "", "1", ""], "age": 60})
    pairs = us130_app.load(table.assign(died=[0, 1, 0, 1, 0]), task=TASK).cohort.values[:, 2]
    assert (len(set(pairs[:4])), np.isnan(pairs).tolist()) == (4, [False] * 4 + [True])


def test_the_platforms_words_get_the_cells_of_ucis_codes(frame):
    rows, task = frame.head(300), US130.adding(Rate("discharge_disposition_id", "age"))
    worded = rows.replace({"discharge_disposition_id": {1: "Discharged to home", "1": "Discharged to home"}})
    worded = worded.replace({"age": {"[70-80)": "74"}}).rename(
        columns={"discharge_disposition_id": "discharge_disposition"}
    )
    assert (worded["discharge_disposition"] == "Discharged to home").any()
    np.testing.assert_array_equal(*(us130_app.load(one, task=task).cohort.values for one in (rows, worded)))


@pytest.mark.parametrize("task", [TASK, US130_RATES, US130.without("diag_1").adding(Rate("diag_1", title="cause"))])
def test_a_task_file_holds_rates_in_the_new_format(task, tmp_path):
    (file := tmp_path / "task.toml").write_text(tomli_w.dumps(task_content(task)))
    assert (read_task(file).features, task_content(task)["format_version"]) == (task.features, 2)


def test_without_drops_a_columns_rates_or_one_by_its_title():
    def titles(task):
        return [feature.title for feature in task.features]

    assert titles(TASK.without("icd")) == ["age"]
    assert titles(TASK.without("rate of icd")) == ["age", "rate of icd and ward"]
    assert not [title for title in titles(US130_RATES.without("diag_1")) if "diag_1" in title]
    assert US130.adding(Rate("diag_1")).without("rate of diag_1").fingerprint == US130.fingerprint


def test_a_rate_can_be_of_a_derived_column():
    task = TASK.adding(Rate("chapter", "ward"), derive=lambda rows: {"chapter": rows["icd"].str[:2]})
    table = task.made_up(200)
    by_hand = us130_app.load(table.assign(chapter=table["icd"].str[:2]), task=TASK.adding(Rate("chapter", "ward")))
    np.testing.assert_array_equal(us130_app.load(table, task=task).cohort.values, by_hand.cohort.values)
    assert task.fingerprint != by_hand.task.fingerprint


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Rate(), "needs the names of its columns"),
        (lambda: Rate(["a", "b"]), "needs the names of its columns"),
        (lambda: TASK.adding(Rate("Died")), "both the outcome and in a rate"),
        (lambda: TASK.adding(Rate("icd", "mrn")), "both the patient and in a rate"),
        (lambda: TASK.adding(Rate("icd")), "is a feature already"),
        (lambda: TASK.adding(*(Rate(f"code {n}") for n in range(31))), "the limit is 32"),
        (lambda: Task([Rate("icd")], "died", groups=["rate of icd"]), "has no groups"),
        (lambda: us130_app.load(TASK.made_up(50).drop(columns="ward"), task=TASK), "has no column ward"),
        (lambda: us130_app.load("synthetic", rows=100, task=TASK).cohort.design(), "until a run learns them"),
        (lambda: plan_for("logistic", task=TASK, epsilon=1), "'rate of icd' is learned from counts .* no noise"),
    ],
)
def test_what_cannot_work_is_refused(make, cause):
    with pytest.raises(InputError, match=cause):
        make()


def test_all_rates_take_one_exchange():
    plain = plan_for("boosting", task=Task([Category("icd", ["a"])], "died"), exchanges=24)
    rated = plan_for("boosting", task=TASK, exchanges=24)
    assert (rated.rounds, rated.schedule[0]) == (plain.rounds - 1, ("code_rates", 1))
    assert "code_rates" not in dict(plain.schedule)


def one_more(array):
    array = array.astype(int)
    array.flat[0] += 1
    return array


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("events", lambda counts: -counts),
        ("events", lambda counts: counts.astype(int) * 1000),
        ("events", lambda counts: counts * np.nan),
        ("events", lambda counts: counts / 2),
        ("events", lambda counts: counts * [[1], [0]]),
        ("rows", lambda counts: counts.astype(int) * 2),
        ("rows", lambda counts: counts[:, :, :100]),
        ("patients", one_more),
        ("patients", lambda counts: 0 * counts),
    ],
)
def test_impossible_counts_are_set_aside(name, spoil):
    rows = us130_app.load("synthetic", rows=900, task=TASK).cohort
    *honest, bad = (counts_payload(rows.take(rows.patients % 3 == place)) for place in range(3))
    bad["sums"][name] = spoil(bad["sums"][name])
    reply, without = (CodeRatesAggregator().aggregate(payloads) for payloads in ([*honest, bad], honest))
    assert column(reply, "accepted") == [True, True, False]
    for field in ("cells", "log_odds", "out_of_fold"):
        np.testing.assert_array_equal(reply[field], without[field])
    assert np.ptp(reply["log_odds"]) > 0


def test_new_task_suggests_a_rate_for_many_codes_alone(tmp_path):
    random, rows = np.random.default_rng(0), 600
    table = pd.DataFrame(
        {
            "diagnosis": [f"I{code}" for code in random.integers(60, size=rows)],
            "drg": random.integers(100, 180, rows),
            "ward": random.choice(list("ABCD"), rows),
            "pulse": random.integers(50, 120, rows),
            "patient_id": random.integers(150, size=rows),
            "comment": [f"seen by {row}" for row in range(rows)],
            "died": random.integers(2, size=rows),
        }
    )
    task, remarks = draft_task(table, Choices("died"))
    [remark] = [text for text in remarks if "rate_of" in text]
    assert (remark.partition(":")[0], task.rates) == ("diagnosis, drg", {})
    section, _, line = remark.partition("such as ")[2].partition(", or in Python")[0].partition(" with the line ")
    (file := tmp_path / "task.toml").write_text(f"{tomli_w.dumps(task_content(task))}\n{section}\n{line}\n")
    assert read_task(file).features[-1] == Rate("diagnosis")
    assert not np.isnan(us130_app.load(table, task=file).cohort.values[:, -1]).any()
