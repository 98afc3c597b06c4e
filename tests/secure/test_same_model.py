"""A secure run gives the plain run's result."""

import numpy as np
import pytest

import aggregators
import us130_app
from aggregators import DenseAggregator, Outcome, Payload, SumAggregator
from clients.errors import InputError, RunError
from us130_app import run_local, simulate


@pytest.fixture(scope="module")
def unequal(dataset):
    return us130_app.partition(dataset, 4, "size-skew")


def both(clinics, *arguments, **settings):
    return (simulate(clinics, *arguments, baselines=False, secure=secure, **settings) for secure in (False, True))


def gap(plain, secure):
    return np.abs(plain.scored.probabilities - secure.scored.probabilities).max()


@pytest.mark.parametrize("l2", [1, 0])
def test_exact_regression_is_the_plain_one_even_under_separation(unequal, l2):
    plain, secure = both(unequal, "logistic-exact", options={"l2": l2}, rounds=8)
    assert gap(plain, secure) < 1e-8
    assert secure.model.calibration.threshold == pytest.approx(plain.model.calibration.threshold, abs=1e-8)


@pytest.mark.parametrize("width", [1, 8])
def test_boosting_grows_the_same_trees(unequal, width):
    plain, secure = both(unequal, "boosting", rounds=10, options={"parallel_trees": width})
    assert len(plain.model.predictor.trees) >= 3 * width
    assert secure.model.to_json() == plain.model.to_json()


@pytest.mark.parametrize(
    ("model", "aggregator"),
    [("logistic", name) for name in ("mean", "linear", "fedadam", "scaffold", "gradient_step")]
    + [("svm", "linear_svm"), ("mlp", "fedavg")],
)
def test_an_averaged_model_is_the_plain_one(unequal, model, aggregator):
    plain, secure = both(unequal, model, aggregator, rounds=3, options={"client.steps": 10})
    assert np.ptp(plain.scored.probabilities) > 1e-3
    assert gap(plain, secure) < 1e-4


ROWS = {
    name: np.random.default_rng(size).normal(50, 20, size) for name, size in zip("abcd", (3, 40, 7, 500), strict=True)
}
POOLED = np.concatenate(list(ROWS.values()))


def agreed(results):
    first, *others = results.values()
    for other in others:
        np.testing.assert_equal(other, first)
    return first


def test_sums_of_whole_numbers_are_exact_and_floats_keep_their_precision():
    def work(session, rows):
        sums = {"whole": np.array([len(rows), -(10**11) - len(rows)]), "floats": rows.sum() * np.array([1e6, 1e-12])}
        return session.send("sum", {"sums": sums})["sums"]

    total = agreed(run_local(work, ROWS, secure=True))
    assert total["whole"].tolist() == [550, -4 * 10**11 - 550]
    assert total["floats"] == pytest.approx(POOLED.sum() * np.array([1e6, 1e-12]), rel=1e-14, abs=0)


class Summary(Payload):
    n_samples: int
    mean: float


class RunningMean(SumAggregator):
    """Its sums are not its payload's fields, and it keeps state."""

    schema = Summary

    def sums(self, payload, state):
        return {("sum", 1): np.array(payload.mean * payload.n_samples)}

    def finalize(self, total, state):
        means = [*(state or []), float(total["sum", 1] / total.n_samples)]
        return Outcome({"means": means}, state=means)


def two_means(session, rows):
    session.send("own", {"n_samples": len(rows), "mean": rows.mean()})
    return session.send("own", {"n_samples": len(rows), "mean": (rows**2).mean()})["means"]


def test_a_teams_sum_aggregator_with_its_own_schema_and_state_works():
    means = agreed(run_local(two_means, ROWS, {"own": RunningMean()}, secure=True))
    assert means == pytest.approx([POOLED.mean(), (POOLED**2).mean()], rel=1e-14)


def test_sums_that_need_the_coordinators_state_are_refused_and_not_guessed():
    class Centred(RunningMean):
        def sums(self, payload, state):
            return {("sum", 1): np.array((payload.mean - (state[-1] if state else 0)) * payload.n_samples)}

    with pytest.raises(RunError, match="its method sums uses the state"):
        run_local(two_means, ROWS, {"own": Centred()}, secure=True)


def test_split_candidates_and_counters_come_through():
    def work(session, rows):
        sums = {"g_left": -len(rows), "h_left": 3, "g_right": rows.sum(), "h_right": 3}
        split = session.send("boosting_split", {"candidates": {"age:3": sums}})
        state = {"weight": np.float32([[rows.mean()]]), "steps": np.array(7), "on": np.array([True, False])}
        model = session.send("fedavg", {"n_samples": len(rows), "state_dict": state})["state_dict"]
        return split["gain"], model

    (gain, model), (plain_gain, plain_model) = (agreed(run_local(work, ROWS, secure=s)) for s in (True, False))
    assert gain == pytest.approx(plain_gain, rel=1e-12)
    for name, values in plain_model.items():
        assert model[name].dtype == values.dtype
        np.testing.assert_allclose(model[name], values, rtol=1e-6)


def test_the_secure_median_is_the_median_of_fixed_groups_means():
    values = {f"c{place}": (place + 1, 1000.0 if place == 0 else float(place**2)) for place in range(10)}

    def work(session, own):
        return session.send("median", {"n_samples": own[0], "vector": [own[1]]})["vector"][0]

    sizes, numbers = np.array(list(values.values())).T
    means = [np.average(numbers[first::3], weights=sizes[first::3]) for first in range(3)]
    assert agreed(run_local(work, values, secure=True)) == pytest.approx(np.median(means), rel=1e-14)


def test_the_quorum_counts_the_clinics_behind_the_total():
    def work(fewest):
        return lambda session, rows: session.send("sum", {"sums": {"n": 1}, "options": {"min_clients": fewest}})["sums"]

    assert agreed(run_local(work(4), ROWS, secure=True)) == {"n": 4}
    with pytest.raises(RunError, match="needs at least 5 clients, but has 4"):
        run_local(work(5), ROWS, secure=True)


class Peeking(SumAggregator):
    def combine(self, this):
        return Outcome({"clinics": len(this.payloads)})


@pytest.mark.parametrize(
    ("model", "aggregator", "options", "reason"),
    [
        ("forest", None, {}, "trees of its own.*use boosting"),
        ("logistic", "krum", {}, "the rule krum needs each clinic's own update; use mean"),
        ("logistic", "crowd", {}, "weighs each clinic.*use mean"),
        ("mlp", "fedoui", {}, "weighs each clinic.*use mean"),
        ("logistic", "fedcrf", {}, "weighs each clinic.*use mean"),
        ("logistic", "mean", {"max_weight": 0.5}, "max_weight needs each clinic's own row count; leave that option"),
        ("logistic", "scaffold", {"enrolled": 9}, "enrolled"),
        ("logistic", lambda updates, weights: updates[0], {}, "needs each clinic's own update"),
        ("logistic", DenseAggregator(signals=("loss",)), {}, "each clinic's own loss"),
        ("logistic", "median", {}, "at least 9 clinics, for 3 groups of 3, but has 4"),
        ("logistic", "mean", {"secure.colluders": 3}, "at least 5 clinics.*but has 4"),
        ("logistic", "mean", {"secure.colluders": 0}, "secure.colluders: must be a whole number"),
    ],
)
def test_what_cannot_work_is_refused_before_training(unequal, monkeypatch, model, aggregator, options, reason):
    monkeypatch.setattr("us130_app.simulation.training.federate", None)
    with pytest.raises(InputError, match=reason):
        simulate(unequal, model, aggregator, options=options, secure=True)


def test_a_session_refuses_aggregators_that_read_single_payloads():
    with pytest.raises(RunError, match="nothing was sent to own: .*its own method combine"):
        run_local(lambda session, _: session.send("own", {"sums": {"n": 1}}), ROWS, {"own": Peeking()}, secure=True)
    with pytest.raises(InputError, match="at least 3 clinics"):
        run_local(lambda session, _: None, [1, 2], secure=True)


@pytest.mark.parametrize("name", aggregators.names())
def test_a_contract_says_summable_exactly_if_one_secure_sum_will_do(name):
    aggregator = aggregators.create(name)
    try:
        single_sum = not aggregator.summing(aggregator.settings_for({})).grouped
    except aggregators.AggregationError:
        single_sum = False
    assert aggregator.contract({}).summable == single_sum


def test_on_the_real_data_the_secure_median_withstands_two_sign_flippers(real):
    clinics = us130_app.partition(real, 15)
    result = simulate(clinics, "logistic", "median", attackers=2, attack="sign-flip", baselines=False, secure=True)
    groups = result.metrics["privacy"]["secure_sum"]["groups"].values()
    assert sum(not set(group).isdisjoint(result.attackers) for group in groups) == 2
    assert result.metrics["federated"]["auroc"] >= 0.645
