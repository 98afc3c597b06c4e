"""Each clinic on its own patients: the figures, whose patients they are, the adapted models, and the sentences."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.metrics import brier_score_loss, roc_auc_score

from clients import Model, Number, Task
from clients.errors import InputError
from clients.targets.binary import intercept_shift, is_at_chance
from us130_app import load, partition, simulate
from us130_app.evidence.by_clinic import OwnPatients, mean_gain
from us130_app.report.who_gains import who_gains

FEATURES = [Number("x"), Number("age", centre=50, unit=10)]
TASK = Task(FEATURES, "ill", patient="id")
#: By clinic: its rows, its base log-odds, and the effect of x. In the south, x works the other way round.
CLINICS = {"north": (4000, -2.2, 1.2), "east": (2000, -0.6, 1.2), "south": (900, -1.4, -1.2), "tiny": (80, -1, 1.2)}


@pytest.fixture(scope="module")
def table():
    random, parts = np.random.default_rng(0), []
    for name, (rows, base, effect) in CLINICS.items():
        x, age = random.normal(size=rows).round(1), random.integers(20, 80, rows)
        ill = random.random(rows) < expit(base + effect * x + (age - 50) / 50)
        parts.append(pd.DataFrame({"x": x, "age": age, "ill": ill.astype(int), "site": name}))
    return pd.concat(parts, ignore_index=True).assign(id=lambda rows: rows.index + 1)


@pytest.fixture(scope="module")
def result(table):
    clinics = partition(load(table, task=Task(FEATURES, "ill", patient="id", site="site")))
    return simulate(clinics, "logistic-exact", leave_one_out=True)


@pytest.fixture
def folder(result, tmp_path_factory, no_plots):
    return result.save(tmp_path_factory.mktemp("run")).parent


def figures(labels, risks):
    return {
        "auroc": roc_auc_score(labels, risks),
        "brier": brier_score_loss(labels, risks),
        "observed_expected": labels.sum() / risks.sum(),
    }


def assert_same(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("clinic", CLINICS)
def test_by_clinic_is_what_predict_gives(clinic, table, folder, us130):
    own = table[(table["site"] == clinic) & (table["id"] % 5 == 0)]
    own.to_csv("own.csv", index=False)
    found = json.loads((folder / "metrics.json").read_text())["by_clinic"][clinic]
    assert list(found) == ["local", "federated", "adapted", "left_out"]
    for version, flags in {"federated": [], "adapted": ["--clinic", clinic]}.items():
        assert us130("predict", "--model", folder, "--data", "own.csv", "--out", "p.csv", *flags)[0] == 0
        assert_same(found[version], figures(own["ill"], pd.read_csv("p.csv")["probability"]))


def test_local_and_left_out_are_models_trained_on_just_those_rows(table, result):
    train, test = table[table["id"] % 5 > 0], table[(table["site"] == "south") & (table["id"] % 5 == 0)]
    for version, rows in {"local": train["site"] == "south", "left_out": train["site"] != "south"}.items():
        alone = partition(load(train[rows], task=TASK), 1, test=load(test, task=TASK))
        risks = simulate(alone, "logistic-exact", baselines=False).model.probabilities(alone.test)
        assert_same(result.metrics["by_clinic"]["south"][version], figures(test["ill"], risks))


def test_a_clinic_that_gains_on_everyones_patients_and_loses_on_its_own_is_told_that_it_loses(result, folder):
    assert next(line for line in result.findings["clinics"] if line["clinic"] == "south")["gain"]["low"] > 0
    verdicts = result.by_clinic().xs("federated", level="version")["verdict"]
    assert list(verdicts[list(CLINICS)]) == ["worse", "no clear difference", "worse", "too few patients to tell"]
    assert result.by_clinic().loc["tiny"].drop(columns="verdict").isna().all(axis=None)
    said, page = repr(result), (folder / "report.html").read_text()
    assert (
        "a clear gain for 0, a clear loss for 2, no clear difference for 1, and too few patients to tell for 1" in said
    )
    assert "<td>0</td><td>2</td><td>1</td><td>1</td>" in page
    assert "With the clinic left out of training, the mean gain is -0." in said
    for shown in (said, page):
        assert "the average of the 3 clinics with test patients enough" in shown
        assert "It is a clear loss for north and south." in shown
        assert "no better than chance on the rows of south;" in shown


def test_adapting_fits_each_clinics_rate_and_is_no_part_of_the_published_model(result, folder):
    ratios = result.by_clinic()["observed_expected"]
    assert ratios["north", "federated"] < 0.8 < ratios["north", "adapted"] < 1.2
    assert 0.8 < ratios["east", "adapted"] < 1.2 < ratios["east", "federated"]
    assert (folder / "model.json").read_text() == result.model.to_json()
    assert "north" not in result.model.to_json()
    assert Model.load(folder, clinic="east").calibration == result.adapted("east").calibration


def test_a_shift_solves_its_equation_and_is_finite_without_events():
    risks = np.random.default_rng(0).uniform(0.01, 0.4, 5000)
    labels = np.arange(5000) % 3 == 0
    assert expit(logit(risks) + intercept_shift(risks, labels)).sum() == pytest.approx(labels.sum(), rel=0.005)
    assert -1 < intercept_shift(risks[:20], np.zeros(20)) < 0 < intercept_shift(np.zeros(20), np.ones(20)) < 50


def test_only_a_model_near_chance_on_rows_enough_is_warned_of():
    labels, noise = np.arange(2000) % 5 == 0, np.random.default_rng(0).normal(size=2000)
    cases = [(noise, labels), (np.zeros(2000), labels), (noise + labels / 2, labels), (-1.0 * labels[:90], labels[:90])]
    assert [is_at_chance(expit(scores), outcomes) for scores, outcomes in cases] == [True, True, False, False]


def test_an_adapted_model_that_cannot_be_had_is_refused_with_its_cause(folder, result, tmp_path):
    run = shutil.copytree(folder, tmp_path / "run")

    def refusal(clinic="east"):
        with pytest.raises(InputError) as refused:
            Model.load(run, clinic=clinic)
        return str(refused.value)

    assert "choose from east, north, south, tiny" in refusal("west")
    result.adapted("north").save(run)
    assert "belongs to another model" in refusal()
    (run / "adapted.json").write_text('{"format_version": 1, "sha')
    assert "damaged" in refusal()
    (run / "adapted.json").unlink()
    assert "is missing" in refusal()


def test_intervals_resample_patients_and_the_variances_of_the_mean_gain_add(result):
    test, random = result.federation.test, np.random.default_rng(0)
    risks = {"federated": result.scored.probabilities, "local": random.random(len(test))}
    once = OwnPatients.of(risks, test)
    thrice = OwnPatients.of({name: np.tile(own, 3) for name, own in risks.items()}, test.joined([test] * 3))
    np.testing.assert_allclose(thrice.samples["federated"], once.samples["federated"])
    ratio = once.figures("federated")["intervals"]["observed_expected"]
    error = np.linalg.norm(test.labels - ratio["value"] * risks["federated"]) / risks["federated"].sum()
    assert ratio["high"] - ratio["low"] == pytest.approx(2 * 1.96 * error, rel=0.12)
    one, four = (mean_gain([once] * count, "federated") for count in (1, 4))
    assert four["value"] == pytest.approx(one["value"])
    assert four["high"] - four["low"] == pytest.approx((one["high"] - one["low"]) / 2, rel=0.12)


def test_many_rows_of_a_few_patients_get_no_interval(result):
    test, risks = result.federation.test, {"federated": result.scored.probabilities}
    found = [OwnPatients.of(risks, replace(test, patients=np.arange(len(test)) % count)) for count in (19, 20)]
    assert [own.figures("federated")["intervals"]["auroc"] is None for own in found] == [True, False]


def test_leaving_one_out_is_refused_before_training_where_the_others_are_too_few(us130, frame):
    frame[:500].to_csv("rows.csv")
    for command, cause in {
        "run --clinics 1": "at least 2 clinics",
        "run --clinics 3 --secure": "with one clinic left out",
        "compare --models svm --clinics 2 --attack nan": "at least 2 clinics without a fault",
    }.items():
        code, _, errors = us130(*command.split(), "--data", "rows.csv", "--leave-one-out")
        assert (code, cause in errors, "federated with" in errors) == (2, True, False)


@pytest.fixture(scope="module")
def many_rows():
    return load("synthetic", rows=15_000)


@pytest.mark.parametrize("scheme", ["iid", "round-robin", "age", "specialty", "label-skew", "size-skew"])
def test_a_clinics_test_patients_are_like_its_training_patients(scheme, many_rows):
    clinics = partition(many_rows, 3, scheme)
    total = sum(map(len, clinics.readable.values()))
    for name, train in clinics.readable.items():
        test = clinics.test.take(clinics.test_homes == name)
        assert len(test) / len(clinics.test) == pytest.approx(len(train) / total, abs=0.04)
        assert test.labels.mean() == pytest.approx(train.labels.mean(), abs=1.2 / np.sqrt(len(test)))
        assert test.feature("age").mean() == pytest.approx(train.feature("age").mean(), abs=0.5)


def test_separate_test_rows_go_to_the_clinics_that_train_on_their_age(table):
    train, old = table[:4000], table[4000:].query("age >= 62")
    old = pd.concat([old, old[:1].assign(id=9999, age=99)])
    clinics = partition(load(train, task=TASK), 3, "age", test=load(old, task=TASK))
    assert set(clinics.test_homes) == {"clinic_003"}


def test_a_folders_test_rows_belong_to_the_file_of_their_name(table, tmp_path):
    table = table.assign(x=table["x"] + table["id"] / 1e5)  # or one file would pass for a copy of another
    for (tested, site), rows in table.groupby([table["id"] % 4 == 0, "site"]):
        file = Path(
            tmp_path, "test" if tested else "train", f"{'elsewhere' if tested and site == 'tiny' else site}.csv"
        )
        file.parent.mkdir(exist_ok=True)
        # A training patient among the test rows is dropped, which must not shift the others' clinics.
        (pd.concat([table[:1], rows]) if tested and site == "east" else rows).to_csv(file, index=False)
    train, sites = load(tmp_path / "train", task=TASK), table.set_index("id")["site"]
    held_out, separate = partition(train), partition(train, test=load(tmp_path / "test", task=TASK))
    assert list(held_out.test_homes) == list(sites[held_out.test.patients])
    assert list(separate.test_homes) == list(sites[separate.test.patients].replace("tiny", ""))


def test_test_rows_of_unknown_clinics_give_no_word_on_who_gains(result):
    nowhere = replace(result.federation, test_homes=np.full(len(result.federation.test), ""))
    metrics = replace(result, federation=nowhere).metrics
    assert "nothing says which clinic a test row belongs to" in who_gains([metrics])[0]
    assert json.loads(json.dumps(metrics, allow_nan=False))["by_clinic"]["north"]["federated"]["auroc"] is None


def test_on_the_real_data_adapting_mends_label_skew(real):
    table = simulate(partition(real, 5, "label-skew"), "logistic-exact", baselines=False).by_clinic()
    ratios = table["observed_expected"].unstack()
    assert ratios["federated"].min() < 0.5 < 1.4 < ratios["federated"].max()
    assert ratios["adapted"].between(0.9, 1.1).all()
