"""The figures that the docs promise, on the reference split."""

import numpy as np
import pytest
import statsmodels.api as sm

from clients.tasks.cohort import Cohort
from tests.helpers import plan_for
from us130_app import partition, simulate
from us130_app.runtime.federate import federate


def figures(clinics, *arguments, **settings):
    return simulate(clinics, *arguments, baselines=False, **settings).metrics["federated"]


@pytest.mark.parametrize(
    ("name", "floor"),
    [("logistic", 0.657), ("svm", 0.657), ("mlp", 0.662), ("forest", 0.664), ("boosting", 0.671)],
)
def test_five_iid_clinics(name, floor, real):
    found = figures(partition(real, 5), name)
    assert found["auroc"] >= floor
    assert found["brier"] <= 0.097


def test_130_round_robin_clinics(real):
    assert figures(partition(real, 130, "round-robin"))["auroc"] >= 0.655


def test_two_sign_flippers_break_the_mean_but_not_the_robust_rules(real):
    clinics, attack = partition(real, 10), {"attackers": 2, "attack": "sign-flip"}
    clean = figures(clinics, "logistic", "mean")["auroc"]
    assert figures(clinics, "logistic", "mean", **attack)["auroc"] < 0.6
    for name, options in {
        "median": {},
        "trimmed_mean": {"trim": 2},
        "multi_krum": {"f": 2},
        "geometric_median": {},
    }.items():
        assert figures(clinics, "logistic", name, options=options, **attack)["auroc"] == pytest.approx(clean, abs=0.005)


@pytest.mark.parametrize(
    ("name", "options"),
    [("median", {}), ("trimmed_mean", {"trim": 2}), ("geometric_median", {}), ("krum", {"f": 2}),
     ("multi_krum", {"f": 2}), ("clipped_mean", {}), ("centered_clipping", {})],
)  # fmt: skip
def test_liars_in_calibration_cost_a_robust_rule_nothing(name, options, real):
    clinics, settings = partition(real, 7), {"options": options, "rounds": 4, "attack": "calibration"}
    clean, *attacked = (figures(clinics, "logistic", name, attackers=liars, **settings) for liars in (0, 1, 2))
    assert [found["brier"] for found in attacked] == pytest.approx([clean["brier"]] * 2, abs=0.002)
    assert [found["recall"] for found in attacked] == pytest.approx([clean["recall"]] * 2, abs=0.1)


def test_after_krum_calibration_rests_on_all_clinics_however_unlike(real):
    found = figures(partition(real, 5, "label-skew"), "logistic", "krum", rounds=4)
    assert found["mean_probability"] == pytest.approx(found["event_rate"], abs=0.01)


@pytest.mark.parametrize(
    ("name", "options"),
    [("fedadam", {}), ("fedyogi", {}), ("scaffold", {}), ("fedavg", {"client.prox_mu": 0.01})],
)
def test_the_mlp_trains_on_clinics_of_unlike_ages(name, options, real):
    assert figures(partition(real, 5, "age"), "mlp", name, options=options)["auroc"] >= 0.655


@pytest.mark.parametrize(("attack", "lowest", "highest"), [(None, -0.0005, 0.0005), ("noisy-labels", -np.inf, -0.002)])
def test_reweighting_pays_with_a_noisy_clinic_and_costs_nothing_without(attack, lowest, highest, real):
    clinics = partition(real, 8, "size-skew")
    mean, crowd, fedcrf = (
        figures(clinics, "logistic", name, attack=attack)["log_loss"] for name in ("mean", "crowd", "fedcrf")
    )
    assert lowest <= crowd - mean <= highest
    assert lowest <= fedcrf - mean <= highest


def test_exact_logistic_matches_statsmodels_within_ten_exchanges(real):
    rows = Cohort.joined(list(partition(real, 1).readable.values()))
    design = rows.design()
    separated = design[:, design.any(axis=0) & ~design[rows.labels == 1].any(axis=0)].any(axis=1)
    rows = rows.take(~separated)  # a level with no readmission has no finite fit to compare with
    design = rows.design().astype(float)
    used = np.concatenate([[True], design.any(axis=0)])
    pooled = sm.Logit(rows.labels, sm.add_constant(design)[:, used]).fit(disp=0, tol=1e-10)
    for count in (1, 5, 130):
        parts = {str(i): rows.take(part) for i, part in enumerate(np.array_split(rows.feature("age").argsort(), count))}
        fit = federate(parts, plan_for("logistic-exact", options={"l2": 0}, rounds=10)).model.predictor
        np.testing.assert_allclose(np.append(fit.bias, fit.weights)[used], pooled.params, atol=1e-6, rtol=0)
        np.testing.assert_allclose(np.array(fit.standard_errors)[used], pooled.bse, atol=1e-6, rtol=0)
