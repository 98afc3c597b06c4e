"""The rates that a run learns, against pandas, and what they must never be learned from."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

import us130_app
from clients import Category, InputError, Learner, Model, Number, Predictor, Rate, Task
from clients.learners.catalogue import LEARNERS
from clients.run.rates import folds_of
from clients.run.stopping import validation_rows
from tests.helpers import plan_for
from us130_app.runtime.federate import federate

FEATURES = [Number("age", centre=60, unit=10), Category("ward", ["A", "B"]), Rate("icd"), Rate("icd", "ward")]
TASK = Task(FEATURES, "died", patient="mrn", site="hospital", split="split")
QUICK = {"mlp": {"client.steps": 20}, "forest": {"client.trees": 5}}


def made_up(rows, codes, signal):
    """Three unequal hospitals. Patients come back, mostly with the same code; and some codes are rare."""
    random = np.random.default_rng(0)
    mrn = random.integers(rows // 2, size=rows)
    usual = (random.random(rows // 2) ** 2 * codes).astype(int)
    code = np.where(random.random(rows) < 0.8, usual[mrn], random.integers(codes, size=rows))
    table = pd.DataFrame(
        {
            "mrn": mrn,
            "hospital": random.choice(["big", "middle", "small"], rows // 2, p=[0.7, 0.22, 0.08])[mrn],
            "split": np.where(mrn % 4 == 0, "test", "train"),
            "age": random.normal(60, 10, rows).round(),
            "ward": random.choice(["A", "B"], rows),
            "icd": np.where(code == 1, "", np.char.add("I", code.astype(str))),
        }
    )
    # A patient's rows share their outcome, so folds that parted them would leak it.
    drawn = random.random(rows // 2)[mrn]
    return table.assign(died=(drawn < expit(signal * random.normal(size=codes)[code] - 1)).astype(int))


@pytest.fixture(scope="module")
def table():
    return made_up(2400, 36, signal=2)


def clinics_of(table, task=TASK):
    return us130_app.partition(us130_app.load(table.assign(row_id=table.index), task=task))


def by_pandas(counted, rows, columns, everyone):
    """The log-odds of the codes in `rows`, from the outcomes in `counted`."""
    overall = (counted["died"].sum() + 1) / (len(counted) + 2)
    codes = counted.groupby(columns)["died"].agg(["sum", "size"])
    rate = (logit((codes["sum"] + 100 * overall) / (codes["size"] + 100)) - logit(overall)).rename("rate")
    common = everyone.groupby(columns)["mrn"].nunique() >= 20
    return rows.join(rate[common.reindex(rate.index)], on=columns)["rate"].fillna(0)


def out_of_fold_by_pandas(train, columns):
    folds = folds_of(train["mrn"].to_numpy())
    return pd.concat(by_pandas(train[folds != k], train[folds == k], columns, train) for k in range(5))


def auroc_by_pandas(table):
    """Of the code's rate alone. No other column has any signal."""
    train, test = (table[table["split"] == side] for side in ("train", "test"))
    return roc_auc_score(test["died"], by_pandas(train, test, ["icd"], train))


class Pair(Predictor):
    def log_odds(self, cohort):
        return cohort.values[:, 3].astype(float)


def learned(clinics, **settings):
    """The values that a team's learner is given, by row; and the model."""
    seen = []

    class Spy(Learner):
        default_aggregator, families, predictor_kind, default_rounds = "sum", ("sums",), Pair, 2

        def payload(self):
            seen.append(pd.DataFrame(self.cohort.values, self.cohort.encounters.astype(int)))
            return {"sums": {"rows": len(self.cohort)}}

        def receive(self, reply):
            pass

        def predictor(self):
            return Pair()

    model = federate(clinics.clinics, plan_for(Spy, task=clinics.test.task, **settings)).model
    return pd.concat(seen).groupby(level=0).first(), model


@pytest.mark.parametrize("settings", [{}, {"secure": True}, {"patience": 2}], ids=str)
def test_rates_are_those_of_pandas(settings, table):
    clinics, train, test = clinics_of(table), table[table["split"] == "train"], table[table["split"] == "test"]
    if "patience" in settings:
        aside = [rows.patients[validation_rows(rows)] for rows in clinics.readable.values()]
        train = train[~train["mrn"].isin(np.concatenate(aside))]
    values, model = learned(clinics, **settings)
    for place, columns in ((2, ["icd"]), (3, ["icd", "ward"])):
        expected = out_of_fold_by_pandas(train, columns).sort_index()
        assert 0.02 < (expected == 0).mean() < 0.9
        np.testing.assert_allclose(values[place], expected, atol=0.00501)
        scored = model.rates.applied(clinics.test).values[:, place]
        np.testing.assert_allclose(scored, by_pandas(train, test, columns, train), atol=0.00501)


def test_twenty_rows_of_fewer_patients_have_no_rate(table):
    extra = table[table["split"] == "train"].head(40).assign(died=1, hospital="big")
    enough, few = (
        extra.assign(icd="X", mrn=9000 + np.arange(40) % 20),
        extra.assign(icd="Y", mrn=9100 + np.arange(40) % 19),
    )
    model = learned(clinics_of(pd.concat([table, enough, few], ignore_index=True)))[1]
    new = us130_app.load(extra.head(3).assign(icd=["X", "Y", "never seen"]), task=TASK).cohort
    assert np.sign(model.rates.applied(new).values[:, 2]).tolist() == [1, 0, 0]
    assert json.loads(model.to_json())["rates"].keys() == {"cells", "log_odds"}


@pytest.mark.parametrize("task", [TASK, replace(TASK, patient=None, ignore=["mrn"])], ids=["ids", "no ids"])
def test_the_test_rows_outcomes_change_no_rate(task, table):
    flipped = table.assign(died=table["died"] ^ (table["split"] == "test"))
    (values, model), (others, other) = (learned(clinics_of(one, task)) for one in (table, flipped))
    pd.testing.assert_frame_equal(values, others)
    assert model.to_json() == other.to_json()


def test_an_outcome_of_noise_stays_at_chance():
    table = made_up(12_000, 150, signal=0)
    clinics, train = clinics_of(table), table[table["split"] == "train"]
    values = learned(clinics)[0]
    assert roc_auc_score(train["died"], by_pandas(train, train, ["icd"], train)) > 0.58, "the lookup table misleads"
    for place in (2, 3):
        assert roc_auc_score(train["died"], values[place]) == pytest.approx(0.5, abs=0.03)
    scored = us130_app.simulate(clinics, "boosting", rounds=12, baselines=False).scored
    assert roc_auc_score(clinics.test.labels, scored.probabilities) == pytest.approx(0.5, abs=0.04)


def test_rare_codes_show_nothing_of_their_fold(table):
    """The other folds' overall rate would: it is lowest for the fold with the most events."""
    clinics = clinics_of(table.assign(icd=table["mrn"]))
    run = federate(clinics.clinics, plan_for("logistic", task=TASK, rounds=1))
    assert "rate of icd is the same for every row" in run.notes[0]
    assert not learned(clinics)[0][3].any()


@pytest.mark.parametrize("name", LEARNERS)
def test_every_model_learns_from_a_rate_and_keeps_it(name, table, tmp_path):
    clinics, rounds = clinics_of(table), None if name == "forest" else 8
    result = us130_app.simulate(clinics, name, options=QUICK.get(name), rounds=rounds, baselines=False)
    auroc = roc_auc_score(clinics.test.labels, result.scored.probabilities)
    assert auroc > auroc_by_pandas(table) - 0.05 > 0.6
    assert list(result.course.values())[-1] == pytest.approx(auroc, abs=1e-3)
    assert json.loads(result.model.save(tmp_path).read_text())["format_version"] == 3
    rows = table[table["split"] == "test"].drop(columns="died")
    np.testing.assert_array_equal(Model.load(tmp_path).probabilities(rows), result.scored.probabilities)


def test_a_teams_network_gets_rates_among_its_numbers(table, tmp_path):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Linear):
        def __init__(self, n_inputs, levels):
            super().__init__(n_inputs, 1)

        def forward(self, numbers, categories):
            return super().forward(numbers)

    clinics = clinics_of(table)
    us130_app.simulate(clinics, Net, options=QUICK["mlp"], rounds=3, baselines=False).model.save(tmp_path)
    assert roc_auc_score(clinics.test.labels, Model.load(tmp_path, module=Net).probabilities(clinics.test)) > 0.6


@pytest.fixture(scope="module")
def result(table):
    return us130_app.simulate(clinics_of(table), "logistic-exact")


def test_each_baseline_learns_its_own_rates(result, table):
    np.testing.assert_allclose(result.baselines.pooled.probabilities, result.scored.probabilities, atol=1e-6)
    alone = table[(table["hospital"] == "middle") & (table["split"] == "train")]
    rows = {"middle": us130_app.load(alone, task=TASK).cohort}
    own = federate(rows, plan_for("logistic-exact", task=TASK)).model
    assert 0 < len(own.rates.cells) < len(result.model.rates.cells)
    local = result.baselines.local["middle"].probabilities
    np.testing.assert_allclose(local, own.probabilities(result.federation.test), atol=1e-6)


def test_explanations_and_importance_go_by_the_rates(result):
    model, rows = result.model, result.federation.test
    explained = model.explain(rows)
    total = explained["reference_log_odds"] + explained.filter(like="effect: ").sum(axis=1)
    np.testing.assert_allclose(expit(total), model.probabilities(rows), atol=1e-6)
    highest = np.exp(model.rates.applied(rows).values[:, 2].max())
    assert explained["raises_risk"].str.contains(f"rate of icd = {highest:.2f} times the overall odds").any()
    assert model.importance(rows)["feature"][0] == "rate of icd"


@pytest.mark.parametrize("rates", [None, {"cells": [2**20], "log_odds": [1]}, {"cells": [1, 2], "log_odds": [1]}])
def test_a_model_with_damaged_rates_is_refused(rates, result, tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(json.loads(result.model.to_json()) | {"rates": rates}))
    with pytest.raises(InputError, match="is damaged"):
        Model.load(tmp_path)
