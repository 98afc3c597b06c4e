"""`--secure` on the command line, and what the report says of it."""

import json

import pytest

from us130_app import simulate
from us130_app.report.privacy import sentences


@pytest.fixture
def rows(frame, tmp_path, no_plots):
    frame.head(1500).to_csv(tmp_path / "rows.csv", index=False)
    return ["--data", "rows.csv", "--clinics", 3, "--rounds", 2, "--out", "out"]


def test_run_states_what_was_seen_and_what_it_cost(us130, rows, tmp_path):
    code, out, _ = us130("run", "--secure", *rows)
    assert code == 0
    assert "saw only totals over 3 clinics" in " ".join(out.split())
    privacy = json.loads((tmp_path / "out/metrics.json").read_text())["privacy"]
    assert [privacy[name] for name in ("secure", "epsilon", "delta", "unit")] == [True, None, None, None]
    assert [release["exchanges"] for release in privacy["releases"]] == [1, 2, 1]
    cost = privacy["cost"]
    assert cost["exchanges"] == {"with": 7, "without": 4}
    assert cost["bytes"]["with"] > cost["bytes"]["without"]
    assert cost["auroc"]["with"] == pytest.approx(cost["auroc"]["without"], abs=1e-4)
    assert 0 < cost["largest_change_in_risk"] < 1e-4
    page = (tmp_path / "out/report.html").read_text()
    assert privacy["secure_sum"]["session"][:16] in page
    for phrase in ("No cryptographer", "outside any protection", "What did it cost?"):
        assert phrase in page


def test_compare_leaves_the_forest_out_unless_it_was_asked_for(us130, rows, tmp_path, monkeypatch):
    code, _, error = us130("compare", "--secure", "--models", "logistic,forest", *rows)
    assert (code, "use boosting" in error) == (2, True)
    monkeypatch.setattr("us130_app.cli.comparing.models_for", lambda target: ["svm", "forest"])
    code, out, _ = us130("compare", "--secure", "--option", "secure.colluders=1", *rows)
    assert (code, "Left out: the model forest" in out) == (0, True)
    (run,) = json.loads((tmp_path / "out/report.json").read_text())["runs"]
    assert run["privacy"]["cost"]["largest_change_in_risk"] < 1e-4


def test_a_plain_run_says_that_the_coordinator_saw_everything(clinics):
    metrics = simulate(clinics, "boosting", rounds=2, baselines=False).metrics
    assert [metrics["privacy"][name] for name in ("secure", "secure_sum", "cost")] == [False, None, None]
    said = sentences(metrics, {"row": "stay"})["What could the coordinator learn?"]
    assert said.startswith("All that each clinic sent")
    assert "A bin that holds one stay gives away its outcome" in said


def test_a_clinic_that_leaves_is_named_with_what_that_shows(clinics):
    result = simulate(clinics, rounds=2, attack="wrong-shape", baselines=False, secure=True)
    summed = result.metrics["privacy"]["secure_sum"]
    assert [(item["clinic"], item["exchange"]) for item in summed["left"]] == [(result.attackers[0], 3)]
    assert (summed["clinics"], summed["smallest_sum"], summed["void_exchanges"]) == (5, 4, 1)
    assert result.metrics["cost"]["rounds"] == 2
    assert any("can show what it had sent" in line for line in result.remarks())
    assert "of shape" in result.metrics["failed_clinics"][0]["cause"]
