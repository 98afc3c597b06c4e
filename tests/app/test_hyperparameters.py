"""A privacy setting never fails open, and the platform's form can hold every setting."""

import json
from types import SimpleNamespace

import pandas as pd
import pytest
import yaml
from platform_run import participant, runner_for
from pydantic import TypeAdapter
from scipy.special import logit

from clients import InputError
from us130_app.tool import app
from us130_app.tool.app import ReadmissionTool
from us130_app.tool.config import ToolConfig

# isort: split
from pyfedappwrap.engine.config.system_config import system_settings

pytestmark = [pytest.mark.timeout(60), pytest.mark.usefixtures("in_tool")]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"Epsilon": 1}, "no hyperparameter 'Epsilon'; write epsilon"),
        ({"secure ": "true"}, "write secure"),
        ({"dp": True}, "no hyperparameter 'dp'; remove it"),
        ({"delta": "1e-05"}, "delta is 1e-05, but epsilon is 0"),
        ({"secure": "ture"}, "secure: must be true or false"),
        ({"epsilon": "1,5"}, "epsilon: must be a number"),
        ({"aggregator_options": "epsilon=1"}, "option epsilon"),
    ],
)
def test_a_doubtful_setting_stops_the_run_before_a_file_is_read(settings, cause, files, tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(app, "_table", lambda *given: opened.append(given))
    members = [participant(name, tmp_path, file, settings) for name, file in files.items()]
    results = runner_for(members).run({name: ReadmissionTool() for name in files})
    assert [cause in str(result.error) for result in results.values()] == [True] * 3
    assert not opened


@pytest.mark.parametrize("odd", "ab")
def test_a_clinic_with_a_misspelt_setting_drops_out_alone(odd, files, tmp_path, monkeypatch):
    monkeypatch.setattr("us130_app.tool.outputs.render", lambda *arguments, **more: "<html>")
    sdks_own = {"communication_id": "x", "total_rounds": 4, "output_filename": "last.csv"}
    common = {"federated_rounds": 4, "aggregator_options": "client.steps=5"} | sdks_own
    members = [participant(n, tmp_path, f, common | ({"Secure": True} if n == odd else {})) for n, f in files.items()]
    results = runner_for(members).run({name: ReadmissionTool() for name in files})
    assert [result.error for result in results.values()] == [None] * 3
    tables = {name: (tmp_path / name / "output/predictions.csv").read_text() for name in files}
    assert [name for name, table in tables.items() if "probability" not in table] == [odd]
    assert "write secure" in tables[odd]


def test_the_form_has_no_boolean_and_takes_a_minus_and_an_exponent_as_text(tool):
    declared = {item["name"]: item for item in yaml.safe_load((tool / "app.yml").read_text())["config"]["hyperparams"]}
    assert "BOOLEAN" not in json.dumps(declared)
    assert [declared["secure"][key] for key in ("type", "default", "options")] == [
        "CATEGORICAL",
        "false",
        ["false", "true"],
    ]
    assert declared["intercept_shift"]["type"] == declared["delta"]["type"] == "STRING"
    read = TypeAdapter(ReadmissionTool().c_type).validate_python
    entered = {"secure": "true", "intercept_shift": "-0.3", "epsilon": 1, "delta": "1e-07"}
    assert read(entered) == ToolConfig(secure=True, intercept_shift=-0.3, epsilon=1, delta=1e-7)
    assert read({"intercept_shift": "", "delta": "", "secure": ""}) == ToolConfig()


@pytest.fixture
def predict(model, tmp_path, monkeypatch):
    """As the platform asks for it. Returns the outputs."""
    model.save(system_settings.model_dir)
    monkeypatch.setattr(system_settings, "output_dir", str(tmp_path))
    monkeypatch.setattr("us130_app.tool.outputs.render_prediction", lambda *arguments, **more: "<html>")

    def run(rows, **settings):
        rows.to_csv(tmp_path / "new.csv", index=False)
        tool, outputs = ReadmissionTool(), []
        tool.logger, tool.send_output = SimpleNamespace(info=print), lambda output, mode: outputs.append(output)
        body = {"hyperParams": settings, "inputData": {"data": str(tmp_path / "new.csv")}}
        tool.perform_task(SimpleNamespace(task="START_PREDICTION", body=body))
        return outputs[0]

    return run


def test_a_prediction_takes_the_hyperparameters_of_its_task(predict, frame):
    risks, shifted = (pd.read_csv(predict(frame[:20], intercept_shift=by).predictions) for by in (None, "-0.5"))
    assert list(logit(shifted["probability"]) - logit(risks["probability"])) == pytest.approx([-0.5] * 20, abs=1e-4)
    with pytest.raises(InputError, match="write secure"):
        predict(frame[:20], Secure="true")


@pytest.mark.parametrize("protection", [{"secure": "true"}, {"epsilon": 1}])
def test_a_protected_prediction_quotes_no_cell_and_no_note(protection, predict, frame):
    odd = frame[:50].assign(race=["Asian"] * 40 + ["Martian"] + ["Asian"] * 9)
    assert "unknown values" in predict(odd).report
    report = predict(odd, **protection).report
    assert ("unknown values" in report, "There are notes" in report) == (False, True)
    bad = frame[:50].assign(age="Jane Doe")
    with pytest.raises(InputError, match="Jane Doe"):
        predict(bad)
    with pytest.raises(InputError, match="^new.csv cannot be used. The reason may quote a cell") as raised:
        predict(bad, **protection)
    assert raised.value.__suppress_context__
