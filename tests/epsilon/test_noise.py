"""The accountant, the sampler, the ledger and clipping, each against an oracle of its own."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from prv_accountant import GaussianMechanism, PRVAccountant
from scipy import stats

from clients.privacy import gaussian
from clients.privacy.accountant import epsilon_for, rho_for
from clients.privacy.clipping import Clipped, Patients
from clients.privacy.gaussian import DiscreteGaussian
from clients.privacy.noise import UNITS, BudgetSpentError, Ledger, sensitivity, sigma_for
from tests.helpers import plan_for


@pytest.fixture
def seeded_system(monkeypatch):
    """Statistical tests must not fail by chance."""
    monkeypatch.setattr(gaussian, "urandom", np.random.default_rng(0).bytes)


@pytest.mark.parametrize(("epsilon", "rho"), [(0.5, 0.006642), (1, 0.024356), (3, 0.185070), (8, 1.052358)])
def test_the_budget_is_the_published_one(epsilon, rho):
    assert rho_for(epsilon, 1e-6) == pytest.approx(rho, abs=1e-6)


@pytest.mark.parametrize("epsilon", [0.01, 1, 1000])
@pytest.mark.parametrize("delta", [1e-15, 1e-6, 0.01])
def test_the_budget_never_promises_more_than_the_gaussians_exact_curve(epsilon, delta):
    rho = rho_for(epsilon, delta)
    assert epsilon * (1 - 1e-6) < epsilon_for(rho, delta) <= epsilon
    shift = math.sqrt(2 * rho)
    tails = [stats.norm.logcdf(sign * shift / 2 - epsilon / shift) for sign in (1, -1)]
    assert delta / 100 < math.exp(tails[0]) - math.exp(epsilon + tails[1]) <= delta


def test_an_independent_library_finds_a_whole_runs_releases_within_epsilon():
    shares, times = [0.02, 0.9 / 40, 0.04], [1, 40, 2]
    releases = [GaussianMechanism(1 / math.sqrt(2 * share * rho_for(1, 1e-6))) for share in shares]
    library = PRVAccountant(releases, eps_error=0.02, delta_error=1e-9, max_self_compositions=times)
    _, estimate, upper = library.compute_epsilon(1e-6, times)
    assert estimate == pytest.approx(0.9274, abs=0.002)
    assert upper < 1


@pytest.mark.parametrize("sigma", [1, 2, 7])
def test_small_noise_has_the_discrete_gaussians_chances(sigma, seeded_system):
    drawn, reach = DiscreteGaussian(sigma).draw(60_000), 3 * sigma + 1
    support = np.arange(-40 * sigma, 40 * sigma + 1)
    weights = np.bincount(support.clip(-reach, reach) + reach, np.exp(-(support**2) / (2 * sigma**2)))
    counts = np.bincount(drawn.clip(-reach, reach) + reach)
    assert stats.chisquare(counts, len(drawn) * weights / weights.sum()).pvalue > 0.001


@pytest.mark.parametrize("sigma", [12_345_678, gaussian.MAX_SIGMA - 1])
def test_large_noise_is_normal_down_to_its_last_bits_and_never_reused(sigma, seeded_system):
    noise = DiscreteGaussian(sigma)
    drawn = np.concatenate([noise.draw(250) for _ in range(160)])
    assert stats.kstest(drawn / sigma, "norm").pvalue > 0.001
    assert stats.chisquare(np.bincount(drawn % 16)).pvalue > 0.001
    assert len(set(drawn)) > 0.998 * len(drawn)


def test_a_uniform_number_has_no_bias_from_the_modulus(seeded_system):
    bound = 3 * 2**61  # without rejection, the lowest third would come half of the time
    assert (gaussian._below(bound, 20_000) < 2**61).mean() == pytest.approx(1 / 3, abs=0.02)


@pytest.mark.parametrize("sharers", [1, 4, 129])
def test_the_unknown_shares_add_up_to_the_whole_variance(sharers):
    rho = Fraction(rho_for(1, 1e-6)) * Fraction(9, 400)
    assert sensitivity(245) >= UNITS + math.sqrt(245) + 1
    assert 1 <= sharers * sigma_for(245, rho, sharers) ** 2 * 2 * rho / sensitivity(245) ** 2 < 1.00001


def test_a_ledger_spends_all_of_its_budget_and_no_more():
    ledger, total = Ledger(1.0), Clipped(np.zeros(2), 1.0)
    for _ in range(6):
        ledger.release("step", total, Fraction(1, 7), keep=Fraction(1, 7))
    for share, keep in ((Fraction(1, 7), Fraction(1, 10**9)), (Fraction(-1), 0), (Fraction(0), 0)):
        with pytest.raises(BudgetSpentError):
            ledger.release("step", total, share, keep=keep)
    ledger.release("last", total, Fraction(1, 7))
    assert [(line["name"], line["exchanges"], line["share"]) for line in ledger.statement()] == [
        ("step", 6, 6 / 7),
        ("last", 1, 1 / 7),
    ]
    with pytest.raises(BudgetSpentError, match="nothing was sent"):
        ledger.release("more", total, Fraction(1, 10**9))


def test_a_patient_whose_sum_is_not_finite_counts_for_nothing():
    vectors = np.array([[np.nan, 1], [1, 1], [np.inf, 0], [1e200, 1e200], [0.3, 0.4]])
    with np.errstate(all="ignore"):
        assert Patients(np.array([1, 1, 2, 3, 4])).clipped_sum(vectors, 1).total.tolist() == [0.3, 0.4]


def started(model, cohort):
    plan = plan_for(model, options={"client.clip": 0.7}, epsilon=1)
    learner, random = plan.learner(cohort, plan.job()), np.random.default_rng(1)
    learner.set_up(np.append(100, random.uniform(0, 30, len(learner.scales))), 1e-3)
    learner.step(random.normal(0, 3, len(learner.parameters)))
    return learner


@pytest.mark.parametrize("model", ["logistic", "mlp"])
def test_a_gradient_is_autograds_clipped_patient_by_patient_and_the_predictor_is_that_model(model, dataset):
    cohort = dataset.cohort.take(np.isin(dataset.cohort.patients, np.unique(dataset.cohort.patients)[:60]))
    learner = started(model, cohort)
    inputs = torch.tensor(np.c_[np.ones(len(cohort)), cohort.design() * learner.scales] - learner.centre)
    weights = torch.tensor(learner.parameters, requires_grad=True)
    if model == "logistic":
        scores = inputs @ weights
    else:
        scores = torch.relu(inputs @ weights[:-17].reshape(-1, 16)) @ weights[-17:-1] + weights[-1]
    losses = torch.nn.functional.softplus(scores) - torch.tensor(cohort.labels) * scores
    gradients = np.array(
        [
            torch.autograd.grad(losses[cohort.patients == one].sum(), weights, retain_graph=True)[0].numpy()
            for one in np.unique(cohort.patients)
        ]
    )
    norms = np.linalg.norm(gradients, axis=1)
    assert norms.min() < 0.7 < norms.max()
    assert learner.patients.rows.max() > 2
    np.testing.assert_allclose(learner.gradient().total, np.minimum(1, 0.7 / norms) @ gradients, atol=1e-7)
    np.testing.assert_allclose(learner.predictor().scores(cohort), scores.detach().numpy(), atol=1e-6)
