"""The manual's methods, on the command line and in a shipped tool."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
from app.platform_run import participant, runner_for
from test_manuals_methods import BLOCKS

from aggregators.testing.checks import Verdict
from clients import Model
from clients.methods.local import Local
from clients.run.clinic import Clinic
from clients.tasks.task_file import as_task, task_content
from us130_app import load, partition, simulate
from us130_app.tool.app import ReadmissionTool
from us130_app.tool.serving import register_tool_aggregators

# isort: split
from pyfedappwrap.engine.config.system_config import system_settings

pytestmark = pytest.mark.timeout(120)

SLIPS = """import numpy as np
from clients import Method

def typo(local):
    local.send(local.trian())

def small(local):
    assert local.n_samples > 100 or local.round == 1, "too few"
    local.send(local.train())

def unseeded(local):
    local.send(local.train() * np.random.default_rng().random())

TYPO, SMALL, UNSEEDED = (Method("mean", client=one) for one in (typo, small, unseeded))
"""
FILES = BLOCKS | {"slips": SLIPS, "arity": "from clients import Method\nTWO = Method('mean', lambda local, rows: 0)"}
QUICK = ("--data", "ward.csv", "--task", "task.toml", "--rounds", 2, "--option", "client.steps=3")


@pytest.fixture(autouse=True)
def _team_folder(ward, sepsis, tmp_path, monkeypatch, no_plots):
    monkeypatch.setattr(sys, "path", list(sys.path))
    ward.to_csv(tmp_path / "ward.csv", index=False)
    (tmp_path / "task.toml").write_text(tomli_w.dumps(task_content(sepsis)), encoding="utf-8")
    for name, code in FILES.items():
        (tmp_path / f"{name}.py").write_text(code)
    yield
    for name in FILES:
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("target", "flags", "settings"),
    [("nova:FEDNOVA", ["--attack", "sign-flip"], {"attack": "sign-flip"}), ("sparse:TOP_K", ["--secure"], {})],
)
def test_run_trains_with_both_halves(us130, sepsis, target, flags, settings):
    assert us130("run", *QUICK, "--aggregator", target, *flags, "--no-baselines", "--out", "run")[0] == 0
    module, name = target.split(":")
    clinics, method = partition(load("ward.csv", task=sepsis)), runpy.run_path(f"{module}.py")[name]
    both, plain = (
        simulate(clinics, "logistic", one, rounds=2, options={"client.steps": 3}, baselines=False, **settings).model
        for one in (method, "mean")
    )
    risks = Model.load("run").probabilities(clinics.test)
    np.testing.assert_allclose(risks, both.probabilities(clinics.test), rtol=0, atol=1e-8)
    assert np.abs(risks - plain.probabilities(clinics.test)).max() > 1e-3


def test_a_slip_in_one_method_costs_a_comparison_only_that_run(us130):
    methods = "mean,slips:TYPO,nova:FEDNOVA"
    _, output, errors = us130("compare", *QUICK, "--models", "logistic", "--aggregators", methods, "--out", "all")
    assert pd.read_csv("all/runs.csv")["aggregator"].tolist() == ["mean", "FEDNOVA"]
    assert "'trian' (slips.py, line 5)" in output + errors


@pytest.mark.parametrize(
    ("target", "status", "said"),
    [
        ("slips:TYPO", 1, r"no attribute 'trian' \(slips.py, line 5\)"),
        ("slips:SMALL", 0, r"Zürich dropped out: AssertionError: too few \(slips.py, line 8\)"),
        ("arity:TWO", 2, r"give a function of one argument.*\(arity.py, line 2\)"),
    ],
)
def test_run_names_a_slip_and_its_line(us130, target, status, said):
    code, output, errors = us130("run", *QUICK, "--aggregator", target, "--no-baselines")
    assert code == status
    assert re.search(said, output + errors)


@pytest.mark.parametrize(
    ("target", "failure"),
    [("slips:TYPO", "both halves train together"), ("slips:UNSEEDED", "the same seed gives the same model")],
)
def test_check_finds_a_fault_in_the_clinics_half(us130, monkeypatch, target, failure):
    passed = Verdict(["vector"], {}, validates=True)  # the coordinator's half has tests of its own, and is slow
    monkeypatch.setattr("us130_app.cli.checking.check_aggregator", lambda *given, **named: passed)
    monkeypatch.setattr("us130_app.cli.checking._ROWS", 400)
    code, output, _ = us130("check", target)
    assert (code, re.findall(r"^FAIL +(.+?):", output, re.MULTILINE)) == (1, [failure])


def test_predict_uses_a_clinics_personal_layers(us130, sepsis):
    net = ("--model", "fedbn:Net", "--aggregator", "fedbn:FEDBN")
    assert us130("run", *QUICK, *net, "--no-baselines", "--out", "run")[0] == 0

    def scores(*clinic):
        more = ("--module", "fedbn:Net", "--data", "ward.csv", "--out", "risks.csv")
        assert us130("predict", "--model", "run", *more, *clinic)[0] == 0
        return pd.read_csv("risks.csv")["probability"]

    # A shift of the intercept would keep the patients' order, and other layers do not.
    orders = [scores(*clinic).rank() for clinic in ([], ["--clinic", "North"], ["--clinic", "Zürich"])]
    assert (pd.concat(orders, axis=1).corr().to_numpy()[np.triu_indices(3, 1)] < 0.9999).all()


@pytest.fixture
def shipped(us130, ward, tmp_path, monkeypatch):
    """A function that makes a tool, trains it at the three hospitals, and returns what each of them trained."""

    def train(*arguments, **hyperparameters):
        assert us130("new-tool", "tool", "--task", "task.toml", *arguments)[0] == 0
        for name in FILES:  # the tool must make do with its own copies
            sys.modules.pop(name, None)
            Path(f"{name}.py").unlink()
        files = {clinic: tmp_path / f"{clinic}.csv" for clinic in "abc"}
        for file, (_, rows) in zip(files.values(), ward.groupby("hospital"), strict=True):
            rows.to_csv(file, index=False)

        monkeypatch.chdir("tool")
        sys.path.insert(0, str(Path.cwd()))
        monkeypatch.setattr(system_settings, "model_dir", str(tmp_path / "written/model"))
        served = {}
        monkeypatch.setattr("us130_app.serve", lambda extra, _, **own: served.update(own, extra=extra), raising=False)
        runpy.run_path("main.py", run_name="__main__")
        extra, own = served.pop("extra"), served | {"task": as_task(served["task"])}

        trained, run = [], Clinic.run
        monkeypatch.setattr(Clinic, "run", lambda *given: (trained.append(one := run(*given)), one)[1])
        monkeypatch.setattr(ReadmissionTool, "_local_baseline", lambda *given: None)
        runner = runner_for([participant(one, tmp_path / "written", files[one], hyperparameters) for one in files])
        register_tool_aggregators(runner, extra, **own)
        results = runner.run({clinic: ReadmissionTool(extra, **own) for clinic in files})
        assert [result.error for result in results.values()] == [None] * 3
        for clinic, result in results.items():
            (tmp_path / "written" / clinic / "report.txt").write_text(str(result.result), encoding="utf-8")
        return trained

    return train


def test_a_tool_trains_with_its_method_by_default(shipped, monkeypatch):
    turns, send = [], Local.send

    def overheard(local, update, **fields):
        turns.append((local.round, local.start, update, local.n_samples))
        return send(local, update, **fields)

    monkeypatch.setattr(Local, "send", overheard)
    model = shipped("--aggregator", "nova:FEDNOVA", federated_rounds=5)[0].model.predictor
    _, starts, updates, sizes = map(np.array, zip(*(turn for turn in turns if turn[0] == 2), strict=True))
    shares, steps = sizes / sizes.sum(), np.sqrt(sizes).round()
    per_step = sum(share * update / count for share, update, count in zip(shares, updates, steps, strict=True))
    assert len(set(steps)) == 3
    np.testing.assert_allclose(np.append(model.bias, model.weights), starts[0] + shares @ steps * per_step, atol=1e-6)


def spellings(model, prefix):
    """How a file might hold the tensors whose names start so: packed as in a model's file, or in decimals."""
    found = set()
    for name, values in model.predictor.module.state_dict().items():
        if name.startswith(prefix) and values.is_floating_point():
            found.add(json.loads(model.to_json())["parameters"]["state"][name]["data"])
            found |= {f"{value:.12f}".lstrip("-")[:8] for value in values.ravel().tolist()}
    return found


@pytest.mark.parametrize("secure", [False, True])
def test_no_file_of_a_tool_holds_a_personal_tensor(shipped, tmp_path, secure):
    net = ("--model", "fedbn:Net", "--aggregator", "fedbn:FEDBN", "--option", "client.steps=3")
    trained = shipped(*net, federated_rounds=8 if secure else 5, secure=secure)
    files = [file for folder in ("written", "tool") for file in (tmp_path / folder).rglob("*") if file.is_file()]
    assert {"model.json", "predictions.csv", "explanation.html", "report.txt"} <= {file.name for file in files}
    written = "".join(file.read_text(encoding="latin-1") for file in files)

    published = Model.load(tmp_path / "written/model", module=sys.modules["fedbn"].Net)
    untrained = published.predictor.module.norm
    assert (untrained.weight == 1).all()
    assert not untrained.running_mean.any()
    for own in (one.personal for one in trained):
        personal = spellings(own, "norm.") - spellings(published, "norm.")
        packed = [text for text in personal if "." not in text]
        assert len(packed) == 4
        assert not any(text in written for text in packed)
        assert sum(text in written for text in personal) < 8  # a few decimals may turn up by chance
        assert any(text in written for text in spellings(own, "output.weight"))  # the search finds a shared one
