"""A tool's whole life on the platform, in real `python -m main` processes outside test mode."""

import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from sklearn.metrics import roc_auc_score
from stand_in import image_of, running_platform
from wheel.wheelfile import WheelFile

import us130_app
from clients import Model

RELEASED_TOOL = Path(__file__).parents[1] / "release/stored/tool"
OUTPUTS = ("predictions.csv", "coefficients.csv", "explanation.html", "report")
#: As the platform sends them: text, numbers and null.
SETTINGS = {"model": "svm", "aggregator": None, "aggregator_options": "client.steps=20", "federated_rounds": "6"}
SETTINGS |= {"seed": 3, "validation_share": None}


def texts(container):
    outputs = [container.outputs[name] for name in OUTPUTS]
    return [output.decode() if isinstance(output, bytes) else output for output in outputs]


def table(container):
    return pd.read_csv(io.BytesIO(container.outputs["predictions.csv"]))


def assert_finished(containers):
    assert [container.error for container in containers] == [None] * len(containers)
    assert [[end["status"] for end in one.said("FINISH_FEDERATED_RUN")] for one in containers] == [["FINISHED"]] * 3


def assert_dropped_out(container):
    for text in texts(container):
        assert all(words in text for words in ("NO RESULTS", "has no header row", "start a new run"))
    assert list(table(container)) == ["no_results"]


def test_first_connection_training_publication_and_prediction(tool, files, frame, clinics, tmp_path):
    (bad := tmp_path / "bad.csv").write_text("nothing useful")
    sources = {"north": tool, "south": tool, "released": RELEASED_TOOL}
    folders = {name: shutil.copytree(source, tmp_path / "tools" / name) for name, source in sources.items()}
    # The instructions: copy .env.example, and turn test mode off. The platform's values come as variables.
    example = (tool / ".env.example").read_text()
    (folders["north"] / ".env").write_text(example.replace("TEST_MODE=true", "TEST_MODE=false"))
    # A tool that is older than a hyperparameter does not declare it.
    declared = yaml.safe_load((RELEASED_TOOL / "app.yml").read_text())
    assert declared["config"]["hyperparams"].pop()["name"] == "validation_share"
    (folders["released"] / "app.yml").write_text(yaml.safe_dump(declared))
    before = {path: path.read_bytes() for one in folders.values() for path in (one / "app.yml", one / "README.md")}

    with running_platform(tmp_path / "volumes") as platform:
        north, south, released = everyone = [platform.start(name, folder) for name, folder in folders.items()]
        platform.wait(lambda container: container.said("DATA_LIST_CLIENT_SEND"), everyone)
        assert {path: path.read_bytes() for path in before} == before
        for container in everyone:
            (entry,) = container.said("CONFIG_CHANGED")
            assert entry["longDescription"] == (container.folder / "README.md").read_text()
            assert {"model", "federated_rounds"} < {item["name"] for item in entry["appConfig"]["hyperparams"]}

        # A clinic abstains.
        assert_finished(platform.train({"north": files["a"], "released": files["b"], "south": bad}, SETTINGS))
        assert_dropped_out(south)
        assert all("AUROC" in one.outputs["report"] and "probability" in table(one) for one in (north, released))
        published = north.model
        assert (list(published), released.model, south.model) == (["model.json"], published, {})

        # The coordinator abstains. The same files give the same model, under new ids and in other places.
        assert_finished(platform.train({"south": bad, "north": files["b"], "released": files["a"]}, SETTINGS))
        assert_dropped_out(south)
        assert south.model == north.model == published

        # The platform coordinates, without data.
        assert_finished(platform.train({"south": None, "north": files["b"], "released": files["c"]}, SETTINGS))
        assert south.model == north.model == released.model != published
        published = south.model

        # A run without a model ends in an error, on which the platform stops everyone.
        platform.train({"south": None, "north": files["a"], "released": files["b"]}, {"aggregator": "krum"})
        errors = [container.error for container in everyone if container.error]
        assert errors
        assert all("krum needs at least 5 clients" in error for error in errors)
        assert all(one.process.poll() is not None and not one.model and not one.outputs for one in everyone)

        # The prediction image has the published model, and runs the code of the tool's own wheel.
        image = image_of(tool, published, tmp_path / "image")
        with WheelFile(next((image / "vendor").iterdir())) as wheel:
            wheel.extractall(tmp_path / "installed")
        predictor = platform.start("predictor", image, code=tmp_path / "installed")
        platform.wait(lambda container: container.said("DATA_LIST_CLIENT_SEND"), [predictor])
        (tmp_path / "model.json").write_bytes(published["model.json"])
        model, rows = Model.load(tmp_path), us130_app.load(frame[:300]).cohort
        assert model.name == "svm"
        assert roc_auc_score(clinics.test.labels, model.probabilities(clinics.test)) > 0.57

        def assert_predicted(container):
            assert container.error is None
            found = table(container).set_index("encounter_id")["probability"]
            assert list(found.index) == list(frame[:300]["encounter_id"])
            np.testing.assert_allclose(found[rows.encounters], model.probabilities(rows))

        # As a spreadsheet saves "Unicode text", which the SDK's own check of inputs cannot read.
        upload = frame[:300].drop(columns="readmitted").to_csv(index=False, sep="\t").encode("utf-16")
        url = platform.upload(upload)
        assert_predicted(platform.predict(predictor, inputData={"data": url}))
        assert not any(url.rpartition("/")[2] in text for text in texts(predictor))
        (predictor.volumes / "input/new.csv").write_bytes(upload)
        assert_predicted(platform.predict(predictor, inputFilePaths={"data": "new.csv"}))
        assert "(status 404); upload it again" in platform.predict(predictor, inputData={"data": url + "0"}).error
