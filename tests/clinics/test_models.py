"""Every family: trained, saved, loaded, and refused when its file is damaged."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import us130_app
from aggregators.testing.mutations import mutated
from clients import InputError, Model, oui
from clients.learners.catalogue import LEARNERS
from clients.storage import write_atomically

STORED = Path(__file__).with_name("format_1")
SMALL = {"forest": {"client.trees": 3}, "mlp": {"client.hidden": 4}}


def trained(name, clinics, seed=0):
    return us130_app.simulate(clinics, name, options=SMALL.get(name), rounds=6, seed=seed, baselines=False).model


@pytest.mark.parametrize("name", LEARNERS)
def test_a_saved_model_predicts_the_same_and_the_same_seed_gives_the_same_file(name, clinics, tmp_path):
    model = trained(name, clinics)
    file = model.save(tmp_path / "first")
    np.testing.assert_array_equal(
        Model.load(tmp_path / "first").probabilities(clinics.test), model.probabilities(clinics.test)
    )
    assert trained(name, clinics).save(tmp_path / "again").read_bytes() == file.read_bytes()
    assert (trained(name, clinics, 1).save(tmp_path / "other").read_bytes() == file.read_bytes()) == (
        name == "logistic-exact"
    )


@pytest.mark.parametrize("name", LEARNERS)
def test_files_of_format_1_still_open_and_predict_as_they_did(name):
    """These files stand for what users have stored. Never write them again."""
    expected = json.loads((STORED / "probabilities.json").read_text())[name]
    rows = us130_app.load(STORED / "encounters.csv").cohort
    np.testing.assert_allclose(Model.load(STORED / f"{name}.json").probabilities(rows), expected, atol=1e-9)


@pytest.mark.parametrize("name", LEARNERS)
@given(data=st.data())
def test_a_mutated_file_is_refused_or_gives_probabilities(name, clinics, tmp_path_factory, data):
    file = tmp_path_factory.getbasetemp() / "mutated.json"
    file.write_text(json.dumps(data.draw(mutated(json.loads((STORED / f"{name}.json").read_text())))))
    try:
        probabilities = Model.load(file).probabilities(clinics.test.take(slice(20)))
    except InputError:
        return
    assert np.all((probabilities >= 0) & (probabilities <= 1))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: "[]", "no format_version"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 5'), "newer version"),
        (lambda text: text.replace('"encoder_version": 1', '"encoder_version": 2'), "newer version"),
        (lambda text: text.replace('"slope": ', '"slope": -'), "calibration.slope"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(edit, message, tmp_path):
    (tmp_path / "model.json").write_text(edit((STORED / "logistic.json").read_text()))
    with pytest.raises(InputError, match=message):
        Model.load(tmp_path)


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    write_atomically(tmp_path / "a", "old")
    monkeypatch.setattr("os.fsync", lambda file: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_atomically(tmp_path / "a", "new")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a", "old")]


def test_importance_finds_what_the_synthetic_risk_is_made_of(model, clinics):
    top = set(model.importance(clinics.test)["feature"][:5])
    assert "inpatient stays in the past year" in top
    assert "repaglinide" not in top


def layered(*middle):
    model = nn.Sequential(nn.Linear(1, 3), *middle, nn.Linear(3, 1))
    model[0].weight.data, model[0].bias.data = torch.ones(3, 1), torch.tensor([-15.5, -23.5, 100])
    return model


PROBE = np.arange(32.0)[:, None]


def test_oui_counts_the_last_hidden_layers_active_rows():
    model = layered(nn.Dropout(0.9), nn.ReLU(inplace=True))
    assert oui(model, PROBE) == pytest.approx((16 + 8 + 0) / 16 / 3)
    assert model.training
    assert not model[0]._forward_hooks


def test_oui_reads_after_a_normalization_or_at_a_named_layer():
    model = layered(nn.BatchNorm1d(3), nn.ReLU())
    model[1].running_mean = torch.tensor([0, -8, 115.5])
    assert (oui(model, PROBE), oui(model, PROBE, layer=model[0])) == (1, 0.5)
    assert model[1].num_batches_tracked == 0


def test_oui_needs_a_hidden_layer():
    with pytest.raises(InputError, match="no hidden layer"):
        oui(nn.Linear(1, 1), PROBE)
