"""Each kind's figures against scikit-learn, statsmodels and plain loops."""

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import d2_tweedie_score, mean_absolute_error, mean_poisson_deviance, r2_score

from aggregators.kernels.survival import censoring_weights, concordant_pairs
from clients.targets.base import Outcomes
from tests.outcomes.rows import task_of
from us130_app import load
from us130_app.evidence.bootstrap import patient_draws


def harrell(risks, times, events, strata):
    """Every pair, one by one."""
    first, later = np.nonzero(
        (events[:, None] == 1)
        & (strata[:, None] == strata)
        & ((times[:, None] < times) | ((times[:, None] == times) & (events == 0)))
    )
    return len(first), (np.sign(risks[first] - risks[later]) + 1).sum() / 2


ROWS = st.lists(
    st.tuples(st.integers(0, 5), st.integers(1, 9), st.integers(0, 1), st.integers(0, 2)), min_size=1, max_size=40
)


@given(ROWS)
def test_concordance_counts_the_pairs_within_each_clinic(rows):
    columns = np.array(rows).T
    pairs, concordant = concordant_pairs(*columns)
    assert (pairs.sum() / 2, concordant.sum() / 2) == harrell(*columns)


@given(ROWS, st.integers(1, 10))
def test_the_weighted_events_are_kaplan_and_meiers_risk(rows, horizon):
    _, times, events, _ = np.array(rows).T
    surviving = np.prod(
        [1 - ((times == t) & (events == 1)).sum() / (times >= t).sum() for t in set(times) if t <= horizon]
    )
    observed = censoring_weights(times, events, horizon) * events * (times <= horizon)
    assert observed.mean() == pytest.approx(1 - surviving, abs=1e-12)


def rows_and_predictions(hospitals, kind):
    rows = load(hospitals, task=task_of(kind)).cohort
    rows = rows.at(rows.sites)
    return rows, rows.task.target.predicted(0.3 * rows.design()[:, 0].astype(float) - 0.2, rows.outcomes)


def test_a_continuous_outcomes_figures(hospitals):
    rows, predicted = rows_and_predictions(hospitals, "continuous")
    target, draws = rows.task.target, patient_draws(rows.patients, 2)
    found = target.resampled(predicted, rows.outcomes, draws)
    for name, oracle in (("r2", r2_score), ("mean_absolute_error", mean_absolute_error)):
        np.testing.assert_allclose(found[name], [oracle(rows.labels, predicted, sample_weight=one) for one in draws])
    balance = target.figures(predicted, rows.outcomes)["observed_less_expected"]
    assert balance == pytest.approx((hospitals.weight - predicted).mean())
    assert target.figures(predicted[:3], Outcomes(np.full(3, 3000.7)))["r2"] is None


def test_a_counts_figures(hospitals):
    rows, predicted = rows_and_predictions(hospitals, "count")
    found = rows.task.target.figures(predicted, rows.outcomes)
    rates = {"y_true": rows.labels / rows.times, "y_pred": predicted / rows.times, "sample_weight": rows.times}
    assert found["deviance_explained"] == pytest.approx(d2_tweedie_score(**rates, power=1))
    assert found["mean_deviance"] == pytest.approx(mean_poisson_deviance(rows.labels, predicted))
    assert found["observed_expected"] == pytest.approx(hospitals.visits.sum() / predicted.sum())


def test_a_survival_outcomes_figures(hospitals):
    rows, risks = rows_and_predictions(hospitals, "survival")
    found = rows.task.target.figures(risks, rows.outcomes)
    pairs, concordant = harrell(risks, rows.times, rows.labels, rows.sites)
    curves = [(len(own), sm.SurvfuncRight(own.days, own.died)) for _, own in hospitals.groupby("hospital")]
    observed = sum(size * (1 - curve.surv_prob[curve.surv_times <= 300][-1]) for size, curve in curves)
    assert found["concordance"] == pytest.approx(concordant / pairs)
    assert found["observed_expected"] == pytest.approx(observed / risks.sum())
    uncensored = Outcomes(np.ones(len(rows), int), rows.times)
    assert rows.task.target.figures(risks, uncensored)["brier"] == pytest.approx(
        np.mean(((rows.times <= 300) - risks) ** 2)
    )


def test_resampled_concordance_follows_the_pairs_of_each_resample(hospitals):
    rows, risks = rows_and_predictions(hospitals.head(400), "survival")
    draws = patient_draws(rows.patients, 30)
    drawn = [np.repeat(np.arange(len(rows)), one) for one in draws]
    counts = np.array([harrell(risks[at], rows.times[at], rows.labels[at], rows.sites[at]) for at in drawn])
    exact, found = counts[:, 1] / counts[:, 0], rows.task.target.resampled(risks, rows.outcomes, draws)["concordance"]
    assert np.std(found - exact) < 0.2 * np.std(exact)


@pytest.mark.parametrize("kind", ["binary", "continuous", "count", "survival"])
def test_slopes_are_the_losss_derivative_and_a_shift_undoes_an_offset(hospitals, kind):
    rows, predicted = rows_and_predictions(hospitals, kind)
    target, outcomes = rows.task.target, rows.outcomes
    scores, direction = target.scores_of(predicted, outcomes), np.random.default_rng(0).normal(size=len(rows))
    up, down = (target.losses(scores + step * direction, outcomes).sum() for step in (1e-6, -1e-6))
    assert target.slopes(scores, outcomes) @ direction == pytest.approx((up - down) / 2e-6, rel=1e-5)
    moved = target.shift(target.predicted(scores + 0.5, outcomes), outcomes)
    assert moved == pytest.approx(target.shift(predicted, outcomes) - 0.5, abs=0.02)
