import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

import aggregators
from us130_app.choices import ATTACKS
from us130_app.simulation.attacks import ONLY_FOR


@pytest.fixture(scope="module")
def data(frame, tmp_path_factory):
    frame.to_csv(path := tmp_path_factory.mktemp("data") / "rows.csv", index=False)
    return path


def read(path):
    return json.loads(path.read_text())


def synthetic_marks(folder):
    """For each file of a run, whether it says that the data was made up."""
    return [
        *(read(folder / name)["synthetic"] for name in ("model.json", "rounds.json")),
        *(read(folder / name)["data"]["synthetic"] for name in ("settings.json", "metrics.json")),
        "synthetic data" in (folder / "importance.csv").read_text(),
        "The data is synthetic" in (folder / "report.html").read_text(),
    ]


def test_a_run_on_rows_that_are_not_marked_as_synthetic_is_not_marked_either(us130, frame, tmp_path, no_plots):
    frame.assign(encounter_id=frame.index).to_csv("rows.csv")
    code, output, _ = us130("run", "--data", "rows.csv", "--rounds", 1, "--no-baselines", "--out", "m")
    assert (code, "SYNTHETIC" in output, synthetic_marks(tmp_path / "m")) == (0, False, [False] * 6)


def test_rows_without_ids_are_split_trained_on_and_scored(us130, frame, tmp_path, no_plots):
    bare = frame.drop(columns=["encounter_id", "patient_nbr"])
    bare[:3000].to_csv("train.csv", index=False)
    bare[3000:].to_csv("test.csv", index=False)
    assert us130("split", "--data", "train.csv", "--clinics", 3, "--out", "three")[0] == 0
    code, output, _ = us130("run", "--data", "three", "--test-data", "test.csv", "--rounds", 1, "--out", "m")
    assert code == 0
    for shown in (output, (tmp_path / "m/report.html").read_text()):
        assert "a patient may be on both sides" in shown
        assert "of other patients" not in shown
    alive = ~bare["discharge_disposition_id"].isin([11, 13])
    counts = read(tmp_path / "m/metrics.json")["data"]
    assert (counts["train_rows"], counts["test_rows"]) == (alive[:3000].sum(), alive[3000:].sum())
    assert us130("predict", "--model", "m", "--data", "test.csv", "--out", "p.csv")[0] == 0
    assert list(pd.read_csv("p.csv")["encounter_id"]) == list(range(1, 1001))


def test_a_run_from_any_folder_leaves_only_its_own_files_and_no_chatter(data, tmp_path):
    (work := tmp_path / "work").mkdir()
    (scratch := tmp_path / "scratch").mkdir()
    (work / ".env").write_text("FOREIGN_KEY=1\n")
    (work / "app.yml").write_text("not: ours")
    command = [sys.executable, "-m", "us130_app", "run", "--data", data, "--rounds", "3", "--out", "out"]
    ended = subprocess.run(
        command,
        cwd=work,
        env=os.environ | {"TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert {path.name for path in work.iterdir()} == {".env", "app.yml", "out"}
    assert list(scratch.iterdir()) == []
    assert {path.name for path in (work / "out").iterdir()} == {
        "model.json",
        "adapted.json",
        "settings.json",
        "metrics.json",
        "rounds.json",
        "importance.csv",
        "report.html",
    }
    assert synthetic_marks(work / "out") == [True] * 6
    assert all(line.startswith("logistic: ") for line in ended.stderr.splitlines() if "font cache" not in line)
    assert "SYNTHETIC" in ended.stdout
    assert len(ended.stdout.splitlines()) < 16
    exchanges = read(work / "out/rounds.json")["exchanges"]
    assert [(one["aggregator"], one["round"]) for one in exchanges] == [
        ("handshake", 1),
        *(("linear", n) for n in (1, 2, 3)),
        ("calibration", 1),
    ]


def test_help_imports_nothing_heavy():
    code = "import sys, us130_app.cli; print(*{'numpy', 'pandas', 'pydantic', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"


def test_predict_reproduces_the_metrics_and_keeps_every_row_in_order(us130, frame, tmp_path, no_plots):
    train, test = frame[frame["patient_nbr"] % 4 > 0], frame[frame["patient_nbr"] % 4 == 0].iloc[::-1]
    for name, table in {
        "train": train,
        "test": test,
        "new": test.drop(columns=["readmitted", "patient_nbr"]),
    }.items():
        table.to_csv(f"{name}.csv", index=False)
    assert us130("run", "--model", "svm", "--data", "train.csv", "--test-data", "test.csv", "--out", "m")[0] == 0
    assert us130("predict", "--model", "m", "--data", "new.csv", "--out", "deep/p.csv")[0] == 0
    predictions, metrics = pd.read_csv("deep/p.csv"), read(tmp_path / "m/metrics.json")
    assert list(predictions["encounter_id"]) == list(test["encounter_id"])
    assert list(predictions["predicted"]) == list(predictions["probability"] >= metrics["federated"]["threshold"])
    alive = ~test["discharge_disposition_id"].isin([11, 13]).to_numpy()
    labels, probabilities = (test["readmitted"] == "<30")[alive], predictions["probability"][alive]
    for name, oracle in (
        ("auroc", roc_auc_score),
        ("auprc", average_precision_score),
        ("brier", brier_score_loss),
    ):
        assert metrics["federated"][name] == pytest.approx(oracle(labels, probabilities))
        assert metrics["local_mean"][name] == pytest.approx(np.mean([own[name] for own in metrics["local"].values()]))
    assert metrics["pooled"]["auroc"] > metrics["local_mean"]["auroc"]
    assert metrics["data"]["source"] == "train.csv"
    assert "would be lost" in us130("predict", "--model", "m", "--data", "new.csv", "--out", "new.csv")[2]
    assert "would be lost" in us130("predict", "--model", "m", "--data", ".", "--out", "new.csv")[2]
    assert "part of the model" in us130("predict", "--model", "m", "--data", "new.csv", "--out", "m/model.json")[2]
    assert "ends in .csv" in us130("predict", "--model", "m", "--data", "new.csv", "--out", "risks.json")[2]


def test_out_replaces_an_earlier_run_and_nothing_else(us130, data, tmp_path, no_plots):
    run = ["run", "--data", data, "--rounds", 1, "--no-baselines", "--out"]
    assert [us130(*run, "m")[0], us130(*run, "m")[0]] == [0, 0]
    for name in ("settings.json", "odds_ratios.csv", "report.html"):
        (tmp_path / name).write_text("{}")
        assert f"{name} is not from an earlier run" in us130(*run, ".")[2]
        assert (tmp_path / name).read_text() == "{}"
        (tmp_path / name).unlink()
    assert "would pass for clinics" in us130("run", "--data", data.parent, "--out", data.parent)[2]


def test_compare_gives_each_option_to_the_runs_that_have_it(us130, data, tmp_path, no_plots):
    arguments = "--models svm --aggregators mean,krum --option f=2 --clinics 7 --rounds 1 --attack nan --out c"
    errors = us130("compare", "--data", data, *arguments.replace("7", "6").split())[2]
    assert "krum needs at least 7 clinics" in errors
    code, output, _ = us130("compare", "--data", data, *arguments.replace("f=2", "f=1").split())
    assert (code, "Faulty on purpose (nan): clinic_001" in output) == (0, True)
    assert [run["aggregator"] for run in read(tmp_path / "c/report.json")["runs"]] == ["mean", "krum"]


def test_a_lone_clinic_equals_its_baselines(us130, data, tmp_path, no_plots):
    assert us130("run", "--model", "logistic-exact", "--data", data, "--clinics", 1, "--out", "m")[0] == 0
    metrics = read(tmp_path / "m/metrics.json")
    assert metrics["federated"] == metrics["pooled"] == metrics["local_mean"]
    assert "ci_low" in pd.read_csv("m/odds_ratios.csv")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --model tree", "choose from logistic, svm"),
        ("run --model mlp --aggregator linear", "use one of fedavg"),
        ("run --aggregator fedoui", "no hidden layer"),
        ("run --aggregator medain", "did you mean median"),
        ("run --option trim", "KEY=VALUE"),
        ("run --option trim=1", "is not an option here"),
        ("run --aggregator krum --option f=many", "option f: must be a number"),
        ("run --aggregator krum --option f=2", "needs at least 7 clinics"),
        ("run --option client.hidden=3", "logistic has no such option"),
        ("run --option device=tpu", "device"),
        ("run --model forest --prox-mu 1", "forest has no such option"),
        ("run --prox-mu -1", "prox_mu"),
        ("run --partition county", "choose from iid"),
        ("run --clinics 0", "--clinics"),
        ("run --clinics 9000", "use fewer clinics"),
        ("run --attackers 2", "need an attack"),
        ("run --attackers 5 --attack nan", "from 0 to 4"),
        ("run --model forest --attack noise", "forest sends none"),
        ("run --data nowhere.csv", "does not exist"),
        ("run --out DATA/x", "not a folder"),
        ("compare --models forest --aggregators median", "cannot be trained with median"),
        ("predict --model . --data DATA --out p.csv", "give the folder"),
        ("compare --models svm --option trim=2", "none of these runs has it"),
        ("check nowhere:thing", "module:attribute"),
        ("list nothing", "there is no aggregator"),
        ("frobnicate", "No such command"),
    ],
)
def test_a_mistake_is_refused_in_one_line_before_training(arguments, message, us130, data, tmp_path, monkeypatch):
    monkeypatch.setenv("US130_DATA", str(data))
    code, _, errors = us130(*arguments.replace("DATA", str(data)).split())
    assert (code, len(errors.splitlines())) == (2, 1)
    assert message in errors
    assert list(tmp_path.iterdir()) == []


def test_split_keeps_every_cell_and_a_bad_file_in_the_folder_costs_only_its_clinic(
    us130, data, frame, tmp_path, no_plots
):
    assert us130("split", "--data", data, "--partition", "round-robin", "--out", "five")[0] == 0
    assert (
        pd.read_csv("five/clinic_002.csv", dtype=str, keep_default_na=False).values.tolist()
        == frame[1::5].astype(str).values.tolist()
    )
    assert "already holds clinic files" in us130("split", "--data", data, "--out", "five")[2]
    (tmp_path / "five/clinic_001.csv").write_text("nothing useful")
    code, output, _ = us130("run", "--data", "five", "--rounds", 2, "--out", "m")
    metrics = read(tmp_path / "m/metrics.json")
    assert (code, metrics["data"]["clinics"], len(metrics["local"])) == (0, 4, 4)
    assert "clinic_001.csv: has no header row" in output
    assert [item["file"] for item in metrics["data"]["unreadable"]] == ["clinic_001.csv"]


@pytest.mark.parametrize("attack", [name for name in ATTACKS if name not in ONLY_FOR])
def test_each_attack_changes_the_model_or_is_set_aside_in_the_open(attack, us130, data, tmp_path, no_plots):
    common = ["run", "--data", data, "--rounds", 2, "--no-baselines", "--out"]
    us130(*common, "clean")
    code, output, _ = us130(*common, "attacked", "--attackers", 2, "--attack", attack)
    assert code == 0
    assert read(tmp_path / "clean/model.json") != read(tmp_path / "attacked/model.json")
    caught = [item["clinic"] for item in read(tmp_path / "attacked/metrics.json")["set_aside"]]
    assert caught == (["clinic_001", "clinic_002"] if attack in ("nan", "wrong-shape") else [])
    assert ("clinic_002 was set aside in 2 of 2 rounds: intercept" in output) == bool(caught)


@pytest.mark.parametrize("attack", ["nan", "wrong-shape"])
@pytest.mark.parametrize("name", ["svm", "mlp", "logistic-exact", "forest", "boosting"])
def test_malformed_payloads_are_set_aside_for_every_model(name, attack, clinics):
    from us130_app import simulate

    result = simulate(clinics, name, rounds=2, attack=attack, baselines=False)
    assert {item["clinic"] for item in result.metrics["set_aside"]} == {"clinic_001"}


def test_markup_and_formulas_stay_text(us130, frame, tmp_path):
    (tmp_path / "in").mkdir()
    names = ["<img src=x onerror=alert(1)>", "[red]$a^$ \x1b[2J", "=SUM(A1)"]
    cells = ["=HYPERLINK(1)", "@cmd", "+x", "-2+3", "a\rb", "-5"]
    for place, name in enumerate(names):
        table = frame[place::3].assign(encounter_id=np.resize(cells, len(frame[place::3])))
        table.to_csv(f"in/{name}.csv", index=False, lineterminator="\r\n")
    frame[:50].assign(age="<script>\x1b]0;").to_csv("in/bad.csv")
    code, output, _ = us130("run", "--data", "in", "--rounds", 2, "--attackers", 2, "--attack", "nan", "--out", "m")
    page = (tmp_path / "m/report.html").read_text()
    assert (code, "\x1b" in output + page, "<script" in page, "<img src=x" in page) == (
        0,
        False,
        False,
        False,
    )
    assert "&lt;img src=x" in page
    assert "[red]$a^$" in output
    os.remove("in/bad.csv")
    us130("predict", "--model", "m", "--data", "in", "--out", "p.csv")
    us130("split", "--data", f"in/{names[2]}.csv", "--clinics", 1, "--out", "s")
    for written in ("p.csv", "s/clinic_001.csv"):
        assert list(pd.read_csv(written)["encounter_id"][:6]) == [
            *(f"'{cell}" for cell in cells[:4]),
            "a\rb",
            "-5",
        ]
    assert "'=SUM(A1).csv" in set(pd.read_csv("p.csv")["file"])


def test_list_names_everything(us130):
    assert set(us130("list")[1].split()) >= {*aggregators.names(), *ATTACKS, "logistic-exact", "size-skew"}
    assert "beta2" in us130("list", "fedadam")[1]
    assert "client.hidden" in us130("list", "mlp")[1]


def test_check_passes_the_tools_example_and_fails_a_draft(us130, tool, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tool), *sys.path])
    (tmp_path / "draft.py").write_text(
        "class Sum:\n def aggregate(self, data, n, meta): return {'x': sum(p['vector'][0] for p in data)}"
    )
    code, output, _ = us130("check", "draft:Sum", "--examples", 10)
    assert (code, "smallest failing payload" in output) == (1, True)
    assert us130("check", "my_aggregator:MyAggregator", "--examples", 20)[0] == 0


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("\nA = 1 / 0", "ZeroDivisionError: division by zero (rule.py, line 2)"),
        ("class A:\n def __init__(self): self.x", "no attribute 'x' (rule.py, line 2)"),
        ("class A:\n def aggregate(self, data, n, meta): return data[0]['coef'] / 2", "on coef with TypeError"),
    ],
)
def test_check_shows_the_teams_own_error(code, message, us130, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/rule.py").write_text(code)
    status, _, errors = us130("check", "mine/rule.py:A")
    sys.modules.pop("rule", None)
    assert (status, message in errors) == (2, True), errors
