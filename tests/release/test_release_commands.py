"""Every command and flag of the release's `us130`."""

from pathlib import Path

import pandas as pd
import pytest
from release_support import STORED, assert_holds, read_json

from clients import Model

QUICK = "--data rows.csv --rounds 1 --no-baselines"
MODELS = ["logistic", "svm", "mlp", "logistic-exact", "forest", "boosting"]


def write_training_and_test_files():
    rows = pd.read_csv("rows.csv", dtype=str, keep_default_na=False)
    tested = rows["patient_nbr"].astype(int) % 3 == 0
    rows[~tested].to_csv("train.csv", index=False)
    rows[tested].to_csv("test.csv", index=False)


def test_run_with_every_flag(command):
    write_training_and_test_files()
    command(
        "run --model logistic --aggregator trimmed_mean --option trim=2 --option client.steps=5 --prox-mu 0.01 "
        "--data train.csv --test-data test.csv --clinics 5 --partition age --rounds 2 --seed 4 "
        "--attackers 2 --attack sign-flip --baselines --out out"
    )
    expected = {
        "model": "logistic",
        "aggregator": "trimmed_mean",
        "options": {"trim": 2, "client.steps": 5, "client.prox_mu": 0.01},
        "data": {"source": "train.csv", "test_source": "test.csv", "clinics": 5, "partition": "age"},
        "rounds": 2,
        "seed": 4,
        "attack": {"kind": "sign-flip", "clinics": ["clinic_001", "clinic_002"]},
    }
    assert_holds(read_json(Path("out/settings.json")), expected, 0)
    assert len(read_json(Path("out/metrics.json"))["local"]) == 5


def test_compare_with_every_flag(command):
    write_training_and_test_files()
    command(
        "compare --models svm,logistic --aggregators median --option client.steps=5 --data train.csv "
        "--test-data test.csv --clinics 3 --partition round-robin --rounds 1 --seed 4 --seeds 1 "
        "--attackers 1 --attack noise --out out"
    )
    run = {"aggregator": "median", "attack": {"kind": "noise"}, "seeds": [{"seed": 4}], "cost": {"rounds": 1}}
    expected = {
        "data": {"test_source": "test.csv", "clinics": 3, "partition": "round-robin"},
        "runs": [run | {"model": "svm"}, run | {"model": "logistic"}],
    }
    assert_holds(read_json(Path("out/report.json")), expected, 0)


def test_split_then_run_and_predict_on_the_folder(command):
    command("split --data rows.csv --clinics 4 --partition round-robin --seed 3 --out clinics")
    files = [f"clinic_00{number}.csv" for number in range(1, 5)]
    for place, file in enumerate(files):
        encounters = pd.read_csv(f"clinics/{file}")["encounter_id"]
        assert encounters.tolist() == pd.read_csv("rows.csv")["encounter_id"][place::4].tolist()
    command("split --data rows.csv --out clinics", exits=2)

    command("run --data clinics --aggregator fedcrf --rounds 1 --no-baselines")
    (out,) = Path("runs").glob("logistic*")
    assert read_json(out / "metrics.json")["data"]["clinics"] == 4
    assert not read_json(out / "metrics.json").get("pooled")
    assert Model.load(out).name == "logistic"

    command(f"predict --model {out.as_posix()} --data clinics --out predictions.csv")
    predictions = pd.read_csv("predictions.csv")
    assert set(predictions) >= {"encounter_id", "probability", "predicted", "file", "centre_distance", "trained_on"}
    assert predictions["file"].value_counts().to_dict() == dict.fromkeys(files, 375)


def test_list_names_the_models_aggregators_and_their_options(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    options = read_json(STORED / "options.json")["aggregators"]
    listing = command("list")
    assert [name for name in [*MODELS, *options, "size-skew", "little-is-enough"] if name not in listing] == []
    assert "trim_fraction" in command("list trimmed_mean")
    assert "client.dropout" in command("list mlp")


def test_check_exits_1_for_an_aggregator_that_a_bad_payload_spoils(command, monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("release_naive.py").write_text(
        "import numpy as np\n"
        "class Naive:\n"
        "    def aggregate(self, data, n_clients, meta=None):\n"
        "        return {'vector': np.mean([p['vector'] for p in data], axis=0).tolist()}\n"
    )
    command("check release_naive:Naive --examples 1", exits=1)


def test_new_tool_writes_at_least_the_stored_files_and_a_wheel(command):
    command("new-tool my-tool")
    for file in (STORED / "tool").rglob("*"):
        if "__pycache__" not in file.parts:
            assert ("my-tool" / file.relative_to(STORED / "tool")).exists()
    assert len(list(Path("my-tool/vendor").glob("flnet_aggregators-*.whl"))) == 1
    command("new-tool my-tool", exits=2)


@pytest.mark.parametrize("name", ["run", "compare", "predict", "split", "list", "check", "new-tool"])
def test_help(name, command):
    assert name in command("--help")
    assert "--help" in command(f"{name} -h")


@pytest.mark.parametrize("mistake", ["--model nonesuch", "--aggregator nonesuch", "--option nonesuch=1", "--nonesuch"])
def test_a_mistake_exits_2_and_writes_nothing(mistake, command):
    assert "nonesuch" in command(f"run {QUICK} {mistake} --out out", exits=2)
    assert not Path("out").exists()


def test_a_run_that_fails_exits_1(command):
    command(f"run {QUICK} --attack nan --option on_invalid=fail --out out", exits=1)
