"""Networks trained on the GPU, and what a run says of its devices."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from helpers import flat, plan_for
from torch import nn

import aggregators
import us130_app
from clients import InputError
from clients.run.spec import RunSpec
from us130_app.runtime.federate import federate
from us130_app.simulation.workers import _pickled
from us130_app.tool.config import read_config

FEW_STEPS = {"client.steps": 3}
ON_THE_GPU = {"training": ["cuda"], "aggregation": ["cuda"]}


class Embedded(nn.Module):
    """With what a move may miss: indices, buffers, a plain tensor, and one that is made on first use."""

    def __init__(self, n_inputs, levels):
        super().__init__()
        self.codes, self.scale, self.shift = nn.Embedding(levels[0], 2), torch.full((2,), 0.5), None
        self.layers = nn.Sequential(nn.Linear(n_inputs + 2, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, numbers, categories):
        if self.shift is None:
            self.shift = torch.ones(2, device=numbers.device)
        return self.layers(torch.cat([numbers, self.codes(categories[:, 0]) * self.scale + self.shift], 1))


class WithMomentum(Embedded):
    def local_optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class Fragile(nn.Module):
    """On a GPU it spoils its weights and then fails: at its `lasts`th step, if a batch has over `rows` rows."""

    def __init__(self, n_inputs, lasts=2, rows=0):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(n_inputs, 4), nn.Dropout(0.5), nn.Linear(4, 1))
        self.lasts, self.rows = lasts, rows

    def forward(self, batch):
        self.lasts -= batch.is_cuda and len(batch) > self.rows
        if self.lasts == 0:
            self.layers[0].weight.data.fill_(torch.nan)
            raise RuntimeError("CUDA error: out of memory")
        return self.layers(batch)


@pytest.fixture(scope="module")
def wards(dataset):
    rows = dataset.cohort
    return {"a": rows.take(slice(60)), "b": rows.take(slice(60, 160)), "c": rows.take(slice(160, 460))}


def trained(wards, model, aggregator=None, options=None, **settings):
    run = federate(wards, plan_for(model, aggregator, FEW_STEPS | (options or {}), rounds=2, **settings))
    assert run.failures == {}
    return run, run.model.predictor.scores(wards["c"])


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("model", "aggregator", "options"),
    [
        ("mlp", "fedavg", {"client.dropout": 0, "client.prox_mu": 0.1}),
        ("mlp", "scaffold", {"client.dropout": 0}),
        ("mlp", "fedcrf", {"client.dropout": 0}),
        (Embedded, "fedoui", {}),
        (WithMomentum, "fedavgm", {"client.prox_mu": 0.1}),
    ],
)
def test_auto_trains_and_aggregates_on_the_gpu_and_gives_the_cpus_model(wards, model, aggregator, options):
    (run, scores), (on_cpu, expected) = (
        trained(wards, model, aggregator, options, device=on) for on in ("auto", "cpu")
    )
    assert (run.devices, on_cpu.devices) == (ON_THE_GPU, {"training": ["cpu"], "aggregation": ["cpu"]})
    np.testing.assert_allclose(scores, expected, atol=1e-4)


@pytest.mark.cuda
def test_a_methods_term_reaches_a_teams_optimizer_on_the_gpu(wards):
    def update(device, term):
        plan = plan_for(WithMomentum, options=FEW_STEPS, device=device)
        return flat(plan.learner(wards["b"], plan.job()).update_on(np.arange(100), term=term))

    np.testing.assert_allclose(update("cuda", dict), update("cpu", dict), atol=1e-5)
    assert not np.allclose(update("cuda", dict), update("cuda", None), atol=1e-3)


@pytest.mark.cuda
def test_dropout_on_the_gpu_follows_the_seed_and_leaves_the_users_generator_alone(wards):
    before = torch.cuda.get_rng_state()
    first = trained(wards, "mlp")[1]
    assert torch.equal(torch.cuda.get_rng_state(), before)
    torch.cuda.manual_seed(5)
    np.testing.assert_array_equal(trained(wards, "mlp")[1], first)


@pytest.mark.cuda
@pytest.mark.falls_back
def test_a_gpu_that_fails_in_training_costs_only_a_note(wards):
    run, scores = trained(wards, Fragile, aggregators.create("fedavg", device="cpu"), device="cuda")
    np.testing.assert_array_equal(scores, trained(wards, Fragile, device="cpu")[1])
    assert run.devices == {"training": ["cpu"], "aggregation": ["cpu"]}
    assert run.notes == ["cuda ran out of memory, so the rest of a clinic's training ran on the CPU"]


@pytest.mark.cuda
@pytest.mark.falls_back
def test_a_failure_at_one_clinic_is_told_although_the_first_had_none(wards):
    run, _ = trained(wards, lambda n_inputs: Fragile(n_inputs, rows=50))
    assert run.devices == {"training": ["cpu", "cuda"], "aggregation": ["cuda"]}
    assert ["out of memory" in note for note in run.notes] == [True]


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("model", "aggregator", "settings", "training", "aggregation"),
    [
        ("logistic", "fedavg", {}, "cpu", "cpu"),
        ("logistic", "median", {"device": "cuda"}, "cpu", "cuda"),
        ("mlp", "fedavg", {"secure": True}, "cuda", "cpu"),
        ("mlp", "fedadam", {"secure": True}, "cuda", "cuda"),
        ("mlp", lambda updates, weights: weights @ updates, {}, "cuda", "cpu"),
    ],
)
def test_a_run_names_the_devices_that_did_the_arithmetic(wards, model, aggregator, settings, training, aggregation):
    run, _ = trained(wards, model, aggregator, **settings)
    assert run.devices == {"training": [training], "aggregation": [aggregation]}


@pytest.mark.cuda
def test_the_setting_reaches_a_teams_aggregator_without_changing_it(wards):
    own = aggregators.DenseAggregator(rule="median")
    assert trained(wards, "mlp", own, device="cpu")[0].devices["aggregation"] == ["cpu"]
    assert own.device == "auto"


@pytest.mark.cuda
def test_clinics_with_different_hardware_agree():
    terms = [plan_for("mlp", device=device).terms() for device in ("auto", "cpu", "cuda")]
    assert terms[0] == terms[1] == terms[2]
    with pytest.raises(InputError, match="no hyperparameter 'device'"):
        _ = read_config({"device": "cuda"}).spec


@pytest.mark.cuda
def test_a_run_on_the_gpu_stays_in_the_first_process(wards):
    def stays(model, **settings):
        return _pickled(partial(federate, wards, plan_for(model, **settings))) is None

    assert [stays("mlp"), stays("svm", device="cuda"), stays("mlp", device="cpu"), stays("svm")] == [1, 1, 0, 0]


@pytest.mark.cuda
def test_the_flag_reaches_the_terminal_the_report_and_the_files(us130, frame, tmp_path, no_plots):
    frame[:400].to_csv("rows.csv", index=False)
    flags = "--model mlp --clinics 2 --rounds 1 --option client.steps=2 --device cuda --no-baselines"
    code, output, _ = us130("run", "--data", "rows.csv", "--out", "out", *flags.split())
    said = "training ran on the GPU, and aggregation ran on the GPU"
    assert (code, said in output, said in (tmp_path / "out/report.html").read_text("utf-8")) == (0, True, True)
    assert json.loads((tmp_path / "out/metrics.json").read_text())["devices"] == ON_THE_GPU
    assert json.loads((tmp_path / "out/settings.json").read_text())["device"] == "cuda"


@pytest.mark.parametrize("command", ["run", "compare", "tune --option lr=1,2 --aggregator fedadam"])
def test_a_gpu_that_is_asked_for_and_absent_is_refused_before_any_training(us130, command):
    code, _, errors = us130(*command.split(), "--data", "synthetic", "--device", "cuda")
    assert (code != 0, "torch finds no GPU; use 'auto' or 'cpu'" in errors) == (True, True)


def test_another_device_is_refused_with_the_choices(clinics):
    with pytest.raises(InputError, match="device: must be auto, cpu or cuda"):
        us130_app.simulate(clinics, device="mps")
    assert RunSpec().device == "auto"
