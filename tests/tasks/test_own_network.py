"""A team's network: made by a factory, fed categories, stepped by its own optimizer, and saved as numbers."""

import json
import random
import re
import threading
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from team import Net
from torch import nn

import aggregators
from clients import InputError, Model
from clients.run.clinic import Clinic
from tests.helpers import plan_for
from us130_app import load, partition, simulate
from us130_app.runtime.runner import Failure, run_clinics

QUICK = {"options": {"client.steps": 3}, "rounds": 2, "baselines": False}


@pytest.fixture(scope="module")
def hospitals(ward, sepsis):
    return partition(load(ward, task=sepsis))


@pytest.fixture(scope="module")
def saved(hospitals, tmp_path_factory):
    model = simulate(hospitals, Net, **QUICK).model
    return model, model.save(tmp_path_factory.mktemp("net"))


def flat(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach().numpy()


class Linear(nn.Linear):
    def __init__(self, n_inputs):
        super().__init__(n_inputs, 1)


def test_a_factorys_first_weights_follow_the_seed_alone(sepsis):
    def drawn(width):
        layer = Linear(width)
        layer.weight.data[0, :2] = torch.tensor([np.random.rand(), random.random()])  # noqa: NPY002
        return layer

    before = torch.get_rng_state(), random.getstate()
    first, again, other = (flat(plan_for(drawn, seed=seed, task=sepsis).model.template) for seed in (1, 1, 2))
    assert len(first) == len(sepsis.column_names) + 1
    assert (first == again).all()
    assert (first != other).all()
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


def test_a_factory_trains_as_the_instance_that_it_makes(hospitals, sepsis):
    torch.manual_seed(3)
    instance = Net(3, [4, 5])
    made, given = (simulate(hospitals, own, seed=3, **QUICK).model for own in (Net, instance))
    assert (made.name, given.name) == ("Net", "own-network")
    np.testing.assert_array_equal(made.probabilities(hospitals.test), given.probabilities(hospitals.test))


def test_an_argument_with_a_default_is_not_taken_for_the_number_of_inputs(sepsis):
    def lazy(width=5):
        return nn.Sequential(nn.LazyLinear(width), nn.Linear(width, 1))

    assert plan_for(lazy, task=sepsis).model.template[1].in_features == 5
    assert plan_for(partial(Net, width=3), task=sepsis).model.template.output.in_features == 3


def test_forward_gets_scaled_numbers_and_the_indices_of_levels(saved, ward):
    rows, seen = ward.iloc[:2].assign(age=[70, 45], sex=["M", None], lactate=[3, None], ward=["ICU", "medical"]), []
    with saved[0].predictor.module.register_forward_pre_hook(lambda module, given: seen.extend(given)):
        saved[0].predict(rows.assign(platelets=[-9, 350]))
    assert seen[0].tolist() == [[1, 1, 0], [-1.5, 0, 2]]
    assert seen[1].tolist() == [[1, 2], [2, 0]]


@pytest.mark.parametrize("aggregator", ["fedoui", "fedcrf", "scaffold", "fedadam", "median"])
def test_embeddings_and_batchnorm_learn_under_each_kind_of_aggregator(aggregator, hospitals):
    result = simulate(hospitals, Net, aggregator, options={"client.steps": 10}, rounds=6, baselines=False)
    assert not result.metrics["set_aside"]
    assert result.metrics["federated"]["auroc"] > 0.65


class WithAdam(Linear):
    def local_optimizer(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


@pytest.mark.parametrize("mu", [0, 2])
def test_an_own_optimizer_takes_the_steps_on_fedproxs_objective(mu, hospitals, sepsis):
    """Each of a round's four steps sees all of a clinic's rows, so Adam can be written out here."""
    options = {"client.steps": 4, "client.epochs": 4, "client.prox_mu": mu}
    result = simulate(hospitals, WithAdam, options=options, rounds=2, baselines=False)
    theta, clinics = flat(result.plan.model.template).astype(float), hospitals.readable.values()
    for lr in (0.05, 0.005):
        ends = []
        for cohort in clinics:
            rows, local, first, second = np.c_[cohort.design(), np.ones(len(cohort))], theta, 0, 0
            for step in range(1, 5):
                gradient = (1 / (1 + np.exp(-rows @ local)) - cohort.labels) @ rows / len(rows) + mu * (local - theta)
                first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
                local = local - lr * first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
            ends.append(local)
        theta = np.average(ends, axis=0, weights=[len(cohort) for cohort in clinics])
    np.testing.assert_allclose(flat(result.model.predictor.module), theta, atol=1e-5)


def with_optimizer(method):
    return type("Odd", (Linear,), {"local_optimizer": method})


def small_embedding(n_inputs, levels):
    return Net(n_inputs, [count - 1 for count in levels])


@pytest.mark.parametrize(
    ("own", "more", "message"),
    [
        (WithAdam, {"aggregator": "scaffold"}, "WithAdam cannot be trained with scaffold.*local_optimizer.*fedavg"),
        (WithAdam, {"options": {"client.lr": 1}}, "client.lr: the module's local_optimizer.. sets the step size"),
        (with_optimizer(lambda self: "adam"), {}, "returns a str; let it return"),
        (with_optimizer(lambda self, lr: None), {}, "local_optimizer.. raised TypeError"),
        (with_optimizer(lambda self: torch.optim.SGD(Linear(1).parameters())), {}, "not this module's parameters"),
        (small_embedding, {}, r"cannot take rows of 3 numbers and 2 categories \(IndexError.*team.py, line"),
        (lambda n_inputs: Net(n_inputs, [4, 5]), {}, "disagree on categories"),
        (lambda n_inputs, levels: Linear(n_inputs), {}, "disagree on categories"),
        (nn.Linear, {}, r"called as Linear\(n_inputs\).*out_features"),
        (lambda n_inputs: 1 / 0, {}, r"raised ZeroDivisionError.*test_own_network.py, line"),
        (lambda n_inputs: None, {}, "an object of type NoneType"),
        (LogisticRegression, {}, r"write LogisticRegression\(\)"),
        (KNeighborsClassifier(), {}, "neither coefficients to average nor trees"),
    ],
)
def test_what_cannot_work_is_refused_before_training(own, more, message, sepsis):
    with pytest.raises(InputError, match=message):
        plan_for(own, task=sepsis, **more)


class Counting(Linear):
    """Each buffer is set to 1 by training. A server optimizer that stepped it would leave it near 0."""

    def __init__(self, n_inputs):
        super().__init__(n_inputs)
        for number in range(300):
            self.register_buffer(f"tally [{number}], of a kind that no server has heard of *", torch.zeros(1))

    def forward(self, rows):
        for buffer in self.buffers() if self.training else ():
            buffer.fill_(1)
        return super().forward(rows)


def test_very_many_oddly_named_buffers_are_averaged_and_saved(hospitals, tmp_path):
    result = simulate(hospitals, Counting, "fedadam", **QUICK | {"rounds": 1})
    opened = Model.load(result.model.save(tmp_path), module=Counting)
    assert [float(buffer) for buffer in opened.predictor.module.buffers()] == pytest.approx([1] * 300)
    assert not any("buffer" in remark for remark in result.remarks())


class Smooth(Net):
    def activate(self, hidden):
        return hidden.tanh()


def unseeded(seed):
    torch.manual_seed(seed)
    return Net(3, [4, 5])


def named_net(factory):
    return type("Net", (factory,), {})


@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        (partial(Net), partial(Net, width=9), "tensors is .*hidden.weight 9x7.* here and .*hidden.weight 8x7.* there"),
        (Net, named_net(Smooth), "activations is 1 Tanh here and 1 Relu there"),
        (unseeded(1), unseeded(2), "first weights, which follow the seed only if a factory makes them"),
        (
            with_optimizer(WithAdam.local_optimizer),
            with_optimizer(lambda self: torch.optim.SGD(self.parameters(), lr=0.1)),
            r"optimizer is SGD\(lr=0.1\) here and Adam\(lr=0.05",
        ),
        (LogisticRegression(), LogisticRegression(C=5), r"LogisticRegression\(C=5\) here and LogisticRegression\(\)"),
    ],
    ids=["width", "activation", "first weights", "optimizer", "estimator"],
)
def test_a_clinic_with_another_architecture_is_told_at_the_handshake(usual, odd, message, hospitals, sepsis):
    def work(own, cohort):
        plan = plan_for(own, "mean", rounds=1, task=sepsis)
        return lambda app: app.take_part(Clinic(lambda: plan, lambda: (cohort, cohort)))

    works = {name: work(odd if name == "Zürich" else usual, cohort) for name, cohort in hospitals.readable.items()}
    needed = {name: aggregators.create(name) for name in ("handshake", "mean", "calibration")}
    outcomes, _ = run_clinics(works, needed, 3, threading.Event())
    assert [name for name, outcome in outcomes.items() if isinstance(outcome, Failure)] == ["Zürich"]
    assert re.search(message, outcomes["Zürich"].cause)


def test_a_saved_network_predicts_the_same_and_its_file_names_no_code(saved, ward):
    model, file = saved
    for code in (Net, Net(3, [4, 5]), {"Net": Net}):
        assert Model.load(file, module=code).predict(ward).equals(model.predict(ward))
    assert "team" not in file.read_text()
    assert json.loads(file.read_text())["format_version"] == 2
    assert Model.load(file, module=Net).to_json() == file.read_text()


def test_random_constants_outside_the_state_dict_are_made_again(hospitals, tmp_path):
    class Projected(Linear):
        def __init__(self, n_inputs):
            super().__init__(4)
            self.projection = torch.randn(n_inputs, 4)

        def forward(self, rows):
            return super().forward(rows @ self.projection)

    model = simulate(hospitals, Projected, seed=5, **QUICK).model
    opened = Model.load(model.save(tmp_path), module=Projected)
    np.testing.assert_array_equal(opened.probabilities(hospitals.test), model.probabilities(hospitals.test))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (None, "needs the code of the network Net"),
        (partial(Net, width=9), "tensor hidden.weight is 9x7 in this module, and 8x7 in the saved model"),
        (Linear, "tensor weight .* is in this module but not in the saved model"),
        (Smooth, "other scores than the trained model"),
        ("team:Net", "neither a torch module nor a factory"),
    ],
)
def test_opening_without_the_right_code_says_what_to_pass(code, message, saved):
    with pytest.raises(InputError, match=rf"model.json: .*{message}.*module=Net\) or --module"):
        Model.load(saved[1], module=code)


@pytest.mark.parametrize(
    "damage",
    [{"seed": -1}, {"trial_scores": [0.5]}, {"state": {"output.bias": [float("nan")]}}, {"state": {"a": "os:system"}}],
)
def test_a_damaged_networks_file_is_refused(damage, saved, tmp_path):
    content = json.loads(saved[1].read_text())
    content["parameters"] |= damage
    (tmp_path / "model.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match="is damaged"):
        Model.load(tmp_path, module=Net)
