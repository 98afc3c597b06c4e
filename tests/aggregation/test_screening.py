"""The option `screen`, with the aggregators called directly."""

from functools import cache

import numpy as np
import pytest
from helpers import result_of
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import aggregators
from aggregators import AggregationError, unpack
from aggregators.kernels.boosting import SCALE
from aggregators.kernels.screening import harms, suspects
from aggregators.kernels.testimony import HistogramTestimony, NewtonTestimony
from clients.learners.linear.newton_sums import NewtonSums
from clients.learners.trees.boosting import HistogramClient
from clients.targets.base import Outcomes
from clients.targets.binary import Binary

SIZES, TRUTH = (900, 1500, 400, 2500, 700), np.array([1.0, -0.8, 0.6, 0.0])


@cache
def rows_of(place, size):
    """Clinics differ in their size, their patients and their event rate."""
    random = np.random.default_rng(place)
    features = random.normal(0.3 * (place % 3 - 1), size=(size, 4))
    return features, (random.random(size) < expit(features @ TRUTH - 0.5 * (place % 4))).astype(int)


def sums_of(features, labels, patients):
    return NewtonSums(features, Binary(""), Outcomes(labels), patients)


def honest(sizes=SIZES):
    return {f"c{place}": rows_of(place, size) for place, size in enumerate(sizes)}


def flipped(clinics, *names):
    return clinics | {name: (clinics[name][0], 1 - clinics[name][1]) for name in names}


def scaled(start=1, **factors):
    return lambda payload, number: payload | {k: payload[k] * f for k, f in factors.items() if number >= start}


def newton(clinics, lies=None, arrange=list, server=None, **options):
    server = server or aggregators.create("logistic_newton", l2=1, **options)
    sums = {name: sums_of(*rows, np.arange(len(rows[1]))) for name, rows in clinics.items()}
    reply = {"coefficients": np.zeros(5)}
    for number in range(1, 13):
        payloads = {name: own.at(reply["coefficients"]) | {"round": number} for name, own in sums.items()}
        payloads |= {name: lie(payloads[name], number) for name, lie in (lies or {}).items()}
        reply = server.aggregate(arrange([payload | {"client_id": name} for name, payload in payloads.items()]))
        if reply["done"]:
            break
    return reply


def named(reply, *keys):
    found = reply["report"]["screening"]["suspects"]
    return [tuple(one[key] for key in ("clinic", *keys)) if keys else one["clinic"] for one in found]


def pooled(clinics, without=()):
    features, labels = map(np.concatenate, zip(*(rows for n, rows in clinics.items() if n not in without), strict=True))
    fit = LogisticRegression(C=1, solver="newton-cholesky", tol=1e-12).fit(features, labels)
    return np.append(fit.intercept_, fit.coef_)


def test_the_worked_value():
    gradients, everyone = np.array([[40.0], [44], [36], [40], [-120]]), np.arange(5)
    testimony = NewtonTestimony(np.full(5, 400), gradients, [np.eye(1) * 100] * 5, np.zeros(1), np.zeros(1), False)

    def against(suspect):
        judges = np.delete(everyone, suspect)
        return harms(testimony, judges, testimony.fits(judges, judges), testimony.fits(everyone, judges))

    harm, variance = against(4)
    assert harm == pytest.approx([8, 9.98, 5.98, 8], abs=0.005)
    assert 0.5 + 3 * np.sqrt(variance / 4) == pytest.approx([6.5, 6.45, 6.55, 6.5], abs=0.005)
    assert against(0)[0] == pytest.approx([-7.08, -5.40, -6.22, 0], abs=0.01)
    assert list(suspects(testimony, 2, early=False)) == [(4, "harm", 3, 4, pytest.approx(8 / 6.5))]


def test_harm_in_histograms_is_the_rise_in_a_judges_loss_at_its_own_best_intercept():
    random, bins = np.random.default_rng(0), np.array([3, 2, 4, 2])
    gradients, hessians = random.normal(0, 9, (4, 11)), random.uniform(5, 50, (4, 11))
    histograms = np.stack([gradients, hessians, hessians], axis=2) * SCALE
    testimony = HistogramTestimony(np.ones(4), histograms, bins, features=2, trees=2, penalty=7)

    def loss(judge, members):
        total = 0
        for cells in np.split(np.arange(11), bins.cumsum()[:-1]):
            g, h = gradients[members][:, cells].sum(axis=0), hessians[members][:, cells].sum(axis=0)
            step, g, h = -(g - h * g.sum() / h.sum()) / (h + 7), gradients[judge, cells], hessians[judge, cells]
            step -= (g.sum() + h @ step) / h.sum()
            total += g @ step + h @ step**2 / 2
        return total / 2

    judges = np.arange(3)
    harm, _ = harms(testimony, judges, testimony.fits(judges, judges), testimony.fits(np.arange(4), judges))
    assert harm == pytest.approx([loss(j, [*{0, 1, 2, 3} - {j}]) - loss(j, [*{0, 1, 2} - {j}]) for j in judges])


def test_without_a_liar_every_mode_gives_the_same_bits():
    plain, dropping = newton(honest()), newton(honest(), screen="drop")
    assert (result_of(dropping), named(dropping), "screening" in plain["report"]) == (result_of(plain), [], False)


def test_warn_names_a_clinic_and_changes_nothing():
    clinics = flipped(honest(), "c1")
    warned = newton(clinics, screen="warn")
    assert (result_of(warned), named(warned, "round", "votes", "judges")) == (
        result_of(newton(clinics)),
        [("c1", 1, 4, 4)],
    )


@pytest.mark.parametrize(
    ("lie", "finding"),
    [
        (scaled(gradient=-10), (1, "harm")),
        (scaled(start=3, gradient=-300), (3, "harm")),
        (scaled(hessian=100), (1, "harm")),
        (lambda payload, number: payload | {"loss": payload["loss"] * number**3}, (2, "loss")),
    ],
)
def test_after_a_drop_the_fit_and_its_errors_are_the_honest_clinics(lie, finding):
    clinics = honest()
    reply = newton(clinics, {"c1": lie}, screen="drop", on_invalid="fail")
    assert named(reply, "round", "cause") == [("c1", *finding)]
    np.testing.assert_allclose(reply["coefficients"], pooled(clinics, without=["c1"]), atol=1e-8)
    del clinics["c1"]
    for errors in ("standard_errors", "clustered_errors"):
        np.testing.assert_allclose(reply[errors], newton(clinics)[errors], rtol=1e-6)


def test_warn_votes_no_more_once_a_suspect_is_bending_the_model():
    clinics, lies = honest([600] * 7), {"c0": scaled(gradient=-10), "c1": scaled(start=3, gradient=-300)}
    assert named(newton(clinics, lies, screen="warn")) == ["c0"]
    assert named(newton(clinics, lies, screen="drop")) == ["c0", "c1"]


def test_shuffled_labels_are_found_though_they_do_little_harm():
    clinics = honest()
    clinics["c4"] = clinics["c4"][0], np.random.default_rng(0).permutation(clinics["c4"][1])
    assert named(newton(clinics, screen="drop"), "cause") == [("c4", "labels")]


def test_a_clinic_where_nearly_all_have_the_outcome_is_not_taken_for_mislabelled():
    features = rows_of(4, 700)[0]
    sick = features, (np.random.default_rng(0).random(700) < expit(features @ TRUTH + 4.5)).astype(int)
    assert named(newton(honest() | {"c4": sick}, screen="drop")) == []


def test_two_that_inflate_their_size_do_not_hide_each_other():
    inflated = scaled(n_samples=10**4, gradient=-1e4, hessian=1e4, loss=1e4, start=2)
    reply = newton(honest([600] * 7) | {"c1": rows_of(0, 600)}, {"c0": inflated, "c1": inflated}, screen="drop")
    assert sorted(named(reply, "round", "cause")) == [("c0", 2, "harm"), ("c1", 2, "harm")]


@pytest.mark.parametrize(("weight", "tried"), [(1.3, False), (3, True)])
def test_only_a_heavy_pair_gets_a_second_trial(weight, tried):
    # The first two pull opposite ways, so either harms the judges only while the other is left out.
    sizes = np.array([weight, weight, 1, 1, 1]) * 400
    gradients, hessians = (sizes * [0.5, -0.5, 0, 0, 0])[:, None], [np.eye(1) * size / 4 for size in sizes]
    testimony = NewtonTestimony(sizes, gradients, hessians, np.zeros(1), np.zeros(1), False)
    assert bool(list(suspects(testimony, 2, early=False))) == tried


@settings(max_examples=25)
@given(
    liar=st.sampled_from(list(honest())),
    gradient=st.sampled_from([-1e4, -30, -3, -1, 0, 1, 3, 30]),
    hessian=st.sampled_from([0, 0.1, 1, 10, 1e4]),
    loss=st.sampled_from([0, 1, 100]),
    rows=st.sampled_from([1, 1000]),
    start=st.integers(1, 3),
    order=st.permutations(range(5)),
)
def test_a_well_formed_lie_is_dropped_or_leaves_the_slopes_nearly_alone(
    liar, gradient, hessian, loss, rows, start, order
):
    clinics, lie = honest(), scaled(start, gradient=gradient, hessian=hessian, loss=loss, n_samples=rows)
    reply = newton(clinics, {liar: lie}, screen="drop")
    assert named(reply) in ([], [liar])
    np.testing.assert_allclose(
        reply["coefficients"][1:], pooled(clinics, [liar])[1:], atol=1e-7 if named(reply) else 0.15
    )

    def disguised(payloads):
        return [payloads[place] | {"client_id": number} for number, place in enumerate(order)]

    other = newton(clinics, {liar: lie}, disguised, screen="drop")
    assert [(f"c{order[int(name)]}", *rest) for name, *rest in named(other, "round", "votes")] == named(
        reply, "round", "votes"
    )


def test_among_many_clinics_the_judges_are_bounded_and_do_not_depend_on_ids():
    # This lie divides the judges, so another panel would give another count.
    clinics, lie, counts = honest([150 + 5 * place for place in range(40)]), {"c7": scaled(gradient=-22)}, set()
    for shift in range(3):

        def renamed(payloads, shift=shift):
            return [payload | {"client_id": (place + 13 * shift) % 40} for place, payload in enumerate(payloads)]

        ((_, *count),) = named(newton(clinics, lie, renamed, screen="drop"), "votes", "judges")
        counts.add(tuple(count))
    ((votes, judges),) = counts
    assert 16 < votes < judges == 32


def test_a_small_clinic_is_named_but_dropped_only_if_its_sums_are_too_large_for_it():
    clinics = flipped(honest([300, 200, 250, 49]), "c3")
    reply = newton(clinics, screen="drop")
    assert named(reply, "small") == [("c3", True)]
    np.testing.assert_allclose(reply["coefficients"], pooled(clinics), atol=1e-8)
    bolder = newton(clinics, {"c3": scaled(start=3, gradient=100)}, screen="drop")
    assert named(bolder, "small", "round") == [("c3", False, 3)]
    np.testing.assert_allclose(bolder["coefficients"], pooled(clinics, ["c3"]), atol=1e-8)


def test_a_halved_step_makes_no_honest_loss_look_false():
    server, clinics, losses = aggregators.create("logistic_newton", screen="drop"), honest(), []
    point, notes = np.zeros(5), []
    for number in range(1, 9):
        sums = {name: sums_of(*rows, None).at(point) for name, rows in clinics.items()}
        # All understate their curvature alike, so the step overshoots.
        reply = server.aggregate([one | {"hessian": one["hessian"] / 8, "client_id": n} for n, one in sums.items()])
        point, notes = np.array(reply["coefficients"]), notes + reply["report"]["notes"]
        losses += [number for _, cause in named(reply, "cause") if cause == "loss"]
    assert ("the loss rose, so the step was halved" in notes, losses) == (True, [])


def test_a_new_run_forgets_who_was_dropped():
    server = aggregators.create("logistic_newton", l2=1, screen="drop")
    assert named(newton(flipped(honest(), "c1"), server=server)) == ["c1"]
    assert result_of(newton(honest(), server=server)) == result_of(newton(honest()))


@pytest.mark.parametrize("asking", [2, 3])
def test_clients_that_do_not_know_of_warnings_train_beside_those_that_ask_for_them(asking):
    def mixed(payloads):
        return [one | {"options": {"screen": "warn"}} for one in payloads[:asking]] + payloads[asking:]

    reply = newton(honest(SIZES[:4]), arrange=mixed, on_invalid="fail")
    assert (result_of(reply), "screening" in reply["report"]) == (result_of(newton(honest(SIZES[:4]))), asking == 3)


def test_columns_that_two_clinics_hold_are_listed():
    clinics = {name: (x * [1, name in ("c0", "c2"), name != "c1", 0], y) for name, (x, y) in honest().items()}
    assert newton(clinics, screen="warn")["report"]["screening"]["unchecked"] == [2]


def test_what_cannot_be_screened_is_refused_for_drop_and_said_for_warn():
    with pytest.raises(AggregationError, match="needs at least 4 clients, but has 3; add clients or leave out screen"):
        newton(honest(SIZES[:3]), screen="drop")
    assert "under 4 clinics" in newton(honest(SIZES[:3]), screen="warn")["report"]["notes"][0]
    with pytest.raises(AggregationError, match="client_id: is needed for screening"):
        newton(honest(), arrange=lambda payloads: [one | {"client_id": None} for one in payloads], screen="drop")


def boost(clinics, exchanges, width, **options):
    server = aggregators.create("boosting_histogram", exchanges=exchanges, max_depth=2, colsample=0.5, **options)
    bins, kinds, reply = np.full(4, 7), np.zeros(4, bool), {"done": False}
    clients = {
        name: HistogramClient(
            np.digitize(x, [-9, -1, -0.4, 0, 0.4, 1]).T.astype(np.uint8), Outcomes(y), bins, kinds, Binary("")
        )
        for name, (x, y) in clinics.items()
    }
    while not reply["done"]:
        common = {"options": {"parallel_trees": width, "learning_rate": 0.3}}
        reply = server.aggregate(
            [
                one.payload() | common | {"client_id": n, "n_samples": len(one.outcomes.labels)}
                for n, one in clients.items()
            ]
        )
        for client in clients.values():
            client.receive(reply)
    return clients["c0"].model().model_dump(), reply


@pytest.mark.parametrize("width", [1, 3])
def test_boosting_starts_again_without_a_clinic_that_set_the_base_score(width):
    clinics = flipped(honest(), "c1")
    model, reply = boost(clinics, 10, width, screen="drop")
    assert named(reply, "round") == [("c1", 1)]
    assert boost(clinics, 9, width, screen="warn")[0] == boost(clinics, 9, width)[0] != model
    del clinics["c1"]
    assert model == boost(clinics, 9, width)[0]
    assert boost(clinics, 9, width, screen="drop")[0] == model


def forest(effects, sizes=SIZES, absent=(), **options):
    """Each clinic's tree is a stump on the first column, with so much more risk on the right."""
    server, clinics = aggregators.create("forest_union", **options), honest()
    stump = {"left": [1, -1, -1], "right": [2, -1, -1], "feature": [0, -2, -2], "threshold": [0, 0, 0]}
    first = server.aggregate(
        [
            {
                "client_id": name,
                "n_samples": size,
                "n_features": 4,
                "trees": [stump | {"probability": [0, 0.4, 0.4 + e]}],
            }
            for name, size, e in zip(clinics, sizes, effects, strict=True)
        ]
    )
    assert first["groves"] == [1] * 5
    leaves, payloads = np.array([unpack(member["tree"]["probability"])[1:] for member in first["forest"]]), []
    for name, (features, labels) in clinics.items():
        risks, variance = leaves[:, (features[:, 0] > 0).astype(int)], labels.var()
        risks = risks - risks.mean(axis=1, keepdims=True)
        fit = {"grove_gradient": risks @ labels / variance, "grove_hessian": risks @ risks.T / variance}
        payloads.append(fit | {"information": len(labels) * variance, "client_id": name, "n_features": 4})
    return server.aggregate([payload for payload in payloads if payload["client_id"] not in absent])


def test_a_forest_loses_inverted_trees_and_the_others_share_their_weight():
    effects, sizes = [0.3, 0.3, -0.3, 0.2, 0.25], np.array(SIZES)
    reply = forest(effects, screen="drop")
    assert named(reply, "round", "votes") == [("c2", 1, 4)]
    assert reply["tree_weights"] == pytest.approx(sizes * [1, 1, 0, 1, 1] / 5600)
    assert forest(effects, screen="warn")["tree_weights"] == pytest.approx(sizes / 6000)


def test_a_forest_does_not_let_a_clinic_escape_the_vote_by_staying_away():
    effects = [0.3, 0.3, -0.3, 0.2, 0.25]
    assert forest(effects, absent=["c2"], screen="drop")["tree_weights"][2] == 0
    warned = forest(effects, absent=["c2"], screen="warn")
    assert (warned["tree_weights"][2] > 0, "stay in unscreened" in warned["report"]["notes"][0]) == (True, True)


def test_the_rise_in_loss_that_a_judge_predicts_is_close_to_the_true_one():
    """The vote rests on a quadratic. Near the optimum it must agree with the log-loss itself."""
    clinics = honest()
    point = pooled(clinics)
    sums = [sums_of(*rows, None).at(point) for rows in clinics.values()]
    gradients, hessians = np.array([one["gradient"] for one in sums]), [one["hessian"] for one in sums]
    testimony = NewtonTestimony(np.array(SIZES), gradients, hessians, point, np.ones(5), True)
    step, (features, labels) = np.array([[0.2, 0.1, -0.1, 0.05, 0.1]]), clinics["c1"]

    def loss(coefficients):
        scores = features @ coefficients[1:] + coefficients[0]
        return min(log_loss(labels, expit(scores + shift), normalize=False) for shift in np.arange(-0.6, 0.6, 0.02))

    harm, _ = harms(testimony, np.array([1]), 0 * step, step)
    assert harm[0] == pytest.approx(loss(point + step[0]) - loss(point), rel=0.15)
