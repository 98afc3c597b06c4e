"""A team's method with a half at the clinics, from public names alone."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from torch import nn

import aggregators
from aggregators import DenseAggregator
from aggregators.testing import check_aggregator
from clients import InputError, Method, Model, Number, RunError, Task
from clients.run.exchange import Exchange
from us130_app import load, partition, simulate

pytestmark = pytest.mark.timeout(120)

TASK = Task([Number(name) for name in ("c", "a", "b")], "ill", site="ward", split="side")
SIZES = {"east": 200, "north": 48, "south": 16}


@pytest.fixture(scope="module")
def wards():
    """Three clinics of unlike size, case mix and event rate."""
    import pandas as pd

    random, parts = np.random.default_rng(0), []
    for shift, (name, size) in enumerate(SIZES.items()):
        x = random.normal(shift - 1, 1 + shift, (size + 100, 3)).round(3)
        ill = random.random(len(x)) < expit(x @ [1, -0.5, 0.2] + shift - 1)
        sides = ["train"] * size + ["test"] * 100
        parts.append(pd.DataFrame(x, columns=list("cab")).assign(ill=ill.astype(int), ward=name, side=sides))
    return partition(load(pd.concat(parts, ignore_index=True), task=TASK))


def run(clinics, aggregator, model="logistic", rounds=3, steps=5, **more):
    options = {"client.steps": steps} | more.pop("options", {})
    return simulate(clinics, model, aggregator, rounds=rounds, options=options, baselines=False, **more)


def risks(result):
    return result.model.probabilities(result.federation.test)


def with_control(updates, weights, context):
    context.state["control"] = context.state.get("control", 0) + weights @ context.vectors["change"]
    context.reply(control=context.state["control"])
    return weights @ updates


def corrected(local):
    server, own = local.state.get("server", 0), local.state.get("own", 0)
    update = local.train(gradient=lambda weights: server - own + 0 * weights)
    change = -update / (local.steps * local.step_size) - server
    reply = local.send(update, change=change)
    local.state["server"] = reply["control"]
    if reply.accepted:
        local.state["own"] = own + change


OWN_SCAFFOLD = Method(DenseAggregator(rule=with_control, vectors=["change"], robust=False), client=corrected)


@pytest.mark.parametrize(("model", "tolerance"), [("logistic", 1e-7), ("svm", 1e-7), ("mlp", 1e-5)])
def test_scaffold_from_public_names_gives_our_scaffolds_model(wards, model, tolerance):
    own, ours, plain = (risks(run(wards, one, model, 6)) for one in (OWN_SCAFFOLD, "scaffold", "fedavg_delta"))
    np.testing.assert_allclose(own, ours, rtol=0, atol=tolerance)
    assert np.abs(own - plain).max() > 100 * tolerance


def test_a_vector_has_the_order_of_the_rules_columns(wards):
    def rule(updates, weights, context):
        np.testing.assert_array_equal(updates, context.vectors["copy"])
        return weights @ updates

    def client(local):
        update = local.train()
        assert local.send(update, copy=update)["delta"].shape == update.shape

    for model in ("logistic", Normed):
        assert run(wards, Method(DenseAggregator(rule=rule, vectors="copy"), client), model, 1).run.failures == {}


class Normed(nn.Module):
    def __init__(self, n_inputs):
        super().__init__()
        self.hidden, self.norm, self.output = nn.Linear(n_inputs, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)

    def forward(self, rows):
        return self.output(self.norm(self.hidden(rows)).relu())


class WithSGD(Normed):
    def local_optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def plain(local):
    local.send(local.train())


@pytest.mark.parametrize("aggregator", ["linear", "median", "fedadam", "fedoui", "fedcrf"])
def test_the_default_client_written_out_changes_no_bit(wards, aggregator):
    model = Normed if aggregator in ("fedadam", "fedoui") else "logistic"
    np.testing.assert_array_equal(*(risks(run(wards, one, model)) for one in (aggregator, Method(aggregator, plain))))


def test_a_term_for_the_gradient_is_fedprox_under_a_networks_own_optimizer(wards):
    def anchored(local):
        assert local.step_size == pytest.approx([0.05, 0.0275, 0.005][local.round - 1])
        local.send(local.train(gradient=lambda weights: 3 * (weights - local.start)))

    own = risks(run(wards, Method("mean", anchored), WithSGD))
    np.testing.assert_allclose(own, risks(run(wards, "mean", WithSGD, options={"client.prox_mu": 3})), atol=1e-5)
    assert np.abs(own - risks(run(wards, "mean", WithSGD))).max() > 1e-3


def halved(local):
    local.send(local.train() / 2)


def test_a_method_with_a_summable_aggregator_gives_the_same_model_under_secure(wards):
    clear, masked = (risks(run(wards, Method("mean", halved), secure=secure)) for secure in (False, True))
    np.testing.assert_allclose(masked, clear, rtol=0, atol=1e-9)
    assert np.abs(clear - risks(run(wards, "mean"))).max() > 1e-3


def test_an_attacker_forges_what_leaves_whatever_the_client_does(wards):
    seen = []

    def rule(updates, weights):
        seen.append(updates.copy())
        return np.median(updates, axis=0)

    def constant(local):
        local.send(np.full(len(local.start), 0.01))

    run(wards, Method(rule, constant), rounds=1, attack="sign-flip")
    assert sorted(seen[0][:, 0]) == pytest.approx([-0.1, 0.01, 0.01])
    assert run(wards, Method(rule, constant), attack="min-max").run.failures == {}


def test_a_clinic_with_a_bad_vector_is_set_aside_and_the_others_go_on(wards):
    def client(local):
        update = local.train()
        local.send(update, change={200: update, 48: update, 16: update * np.nan}[local.n_samples])

    result = run(wards, Method(OWN_SCAFFOLD.aggregator, client))
    assert [(one["clinic"], one["reason"][:17]) for one in result.metrics["set_aside"]] == [
        ("south", "change: holds NaN")
    ]


def test_the_server_half_of_a_method_passes_the_check():
    assert check_aggregator(OWN_SCAFFOLD, examples=5).passed


def test_a_vector_of_another_length_is_set_aside():
    payloads = [{"n_samples": 1, "vector": [1.0], "change": change} for change in ([2.0], [4.0], [1.0, 1.0])]
    reply = OWN_SCAFFOLD.aggregator.for_a_new_run().aggregate(payloads)
    assert (reply["control"], reply["report"]["clients"][2]["reason"][:22]) == ([3.0], "change: is of length 2")


SLIPS = {
    "ZeroDivisionError": lambda local: 1 / 0,
    "ended without a reply": lambda local: local.train(),
    "called twice": lambda local: (local.send(local.start), local.send(local.start)),
    r"is of shape \(3,\); give a vector of 4 numbers": lambda local: local.send(local.train()[:3]),
    "is a NoneType": lambda local: local.send(None),
    r"takes no steps; list it in .*signals=\['steps'\]": lambda local: local.send(local.start, steps=3),
    "gradient must be a function": lambda local: local.train(gradient=local.start),
    "gradient returns is a NoneType": lambda local: local.train(gradient=lambda weights: None),
    "called inside": lambda local: local.train(gradient=lambda weights: local.train()),
    "steps must be a whole number": lambda local: local.train(steps=2.5),
    "local.options has no k": lambda local: local.options["k"],
    "read-only": lambda local: local.start.fill(0),
    "is complex": lambda local: local.send(local.start * 1j),
}


@pytest.mark.parametrize("cause", SLIPS)
def test_a_slip_in_the_client_ends_with_its_cause_and_its_line(wards, cause):
    line = SLIPS[cause].__code__.co_firstlineno
    with pytest.raises(RunError, match=rf"{cause}.*\(test_own_method.py, line {line}\)"):
        run(wards, Method("mean", SLIPS[cause]))


@pytest.mark.parametrize("secure", [False, True])
def test_a_slip_at_one_clinic_costs_only_that_clinic(dataset, secure):
    clinics = partition(dataset, 4, "size-skew")

    def client(local):
        local.send(local.train())
        assert local.n_samples != len(clinics.readable["clinic_001"]) or local.round < 2, "too large"

    (failure,) = run(clinics, Method("mean", client), secure=secure).metrics["failed_clinics"]
    assert (failure["clinic"], "AssertionError: too large" in failure["cause"]) == ("clinic_001", True)


@pytest.mark.parametrize(
    ("model", "method", "more", "cause"),
    [
        ("logistic-exact", Method("logistic_newton", plain), {}, "which only logistic, svm, mlp and networks take"),
        ("logistic", Method("gradient_step", plain), {}, "there are no local steps"),
        ("logistic", OWN_SCAFFOLD.aggregator, {}, "needs the vector change; send that from the client of a Method"),
        ("logistic", OWN_SCAFFOLD, {"secure": True}, "cannot work on secure sums"),
        ("logistic", Method("sum", plain), {"epsilon": 1}, "cannot be used under epsilon"),
        ("logistic", Method("linear", keep_local="bias"), {}, "need mean or a rule"),
        (Normed, Method("mean", keep_local="*.bn.*"), {}, "no tensor matches '..bn..'; the model has hidden.weight"),
        (Normed, Method("mean", keep_local="*"), {}, "leaves no parameter to share"),
    ],
)
def test_what_cannot_work_is_refused_before_training(wards, model, method, more, cause):
    with pytest.raises(InputError, match=cause):
        simulate(wards, model, method, **more)


@pytest.mark.parametrize(("aggregator", "secure"), [("fedavg", False), ("fedadam", False), ("scaffold", True)])
def test_personal_layers_never_leave_the_clinic(wards, monkeypatch, aggregator, secure):
    sent, round_trip = [], Exchange._round_trip
    monkeypatch.setattr(Exchange, "_round_trip", lambda *given: (sent.append(dict(given[1])), round_trip(*given))[1])
    result = run(wards, Method(aggregator, keep_local=["*.norm.*"]), Normed, secure=secure)
    training = str([payload for payload in sent if "plan" not in payload])
    assert ("hidden.weight" in training, "norm." in training) == (True, False)
    assert not result.model.predictor.module.norm.running_mean.any()
    east, south = (result.adapted(name).predictor.module for name in ("east", "south"))
    assert torch.equal(east.hidden.weight, south.hidden.weight)
    assert not torch.allclose(east.norm.running_mean, south.norm.running_mean, atol=0.1)


def test_a_clinics_own_model_is_its_adapted_one_in_the_report_and_in_the_folder(wards, tmp_path, no_plots):
    from sklearn.metrics import roc_auc_score

    result = run(wards, Method("mean", keep_local=["output.*"]), Normed)
    result.save(tmp_path)
    rows = wards.test.take(wards.test_homes == "east")
    own = result.adapted("east").probabilities(rows)
    np.testing.assert_array_equal(Model.load(tmp_path, module=Normed, clinic="east").probabilities(rows), own)
    shown = result.by_clinic().loc["east", "auroc"]
    assert shown["adapted"] == pytest.approx(roc_auc_score(rows.labels, own), abs=1e-4)
    assert abs(shown["adapted"] - shown["federated"]) > 0.01


def test_an_empty_subclass_of_mean_is_summable_and_one_that_combines_otherwise_is_not():
    class Renamed(aggregators.Mean):
        pass

    class Equal(aggregators.Mean):
        @property
        def uses_weights(self):
            return False

    assert [DenseAggregator(rule=kind()).contract({}).summable for kind in (Renamed, Equal)] == [True, False]
