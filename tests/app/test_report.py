import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from clients.tables.cohort import Cohort
from us130_app import simulate
from us130_app.cli.commands import Setting, compare
from us130_app.report.analysis import Baselines, Scored, analyse
from us130_app.report.answer import answer


@pytest.fixture(scope="module")
def folder(frame, tmp_path_factory):
    out = tmp_path_factory.mktemp("compare")
    frame.to_csv(out / "rows.csv")
    setting = Setting(str(out / "rows.csv"), None, 3, None, None, None)
    compare(setting, ["logistic,logistic-exact"], ["median", "linear"], [], 4, range(2), out)
    return out


def test_compare_writes_the_same_figures_as_json_and_as_a_page(folder):
    content, page = json.loads((folder / "report.json").read_text()), (folder / "report.html").read_text()
    runs = [(run["model"], run["aggregator"], len(run["seeds"])) for run in content["runs"]]
    assert runs == [
        ("logistic", "median", 2),
        ("logistic", "linear", 2),
        ("logistic-exact", "logistic_newton", 2),
    ]
    assert all(
        f"{run[who]['auroc']:.4f}" in page for run in content["runs"] for who in ("federated", "pooled", "local_mean")
    )
    assert all(text.replace("'", "&#39;") in page for text in content["answer"].values())
    for notice in (
        "Not for clinical use",
        "The data is synthetic",
        "clinics are simulated",
        "too small to show",
        "spread over seeds",
        "clustered by patient",
    ):
        assert notice in page
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)"', page))


@pytest.mark.parametrize("width", [375, 1400])
def test_in_a_browser_every_plot_loads_and_nothing_overflows(width, folder, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("needs Chromium on the PATH")
    probe = """const page = frames[0].document, root = page.documentElement; document.title = JSON.stringify({
        overflow: root.scrollWidth - root.clientWidth,
        images: [...page.images].map(image => image.naturalWidth && image.width),
        answer: page.querySelector('dd').getBoundingClientRect().top})"""
    (tmp_path / "frame.html").write_text(
        f'<iframe width="{width}" height="800" src="{(folder / "report.html").as_uri()}" onload="{probe}"></iframe>'
    )
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        browser,
        *(f"--{flag}" for flag in flags.split()),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    page = subprocess.run(
        [*command, (tmp_path / "frame.html").as_uri()], capture_output=True, text=True, check=True
    ).stdout
    seen = json.loads(re.search(r"<title>(.*)</title>", page)[1])
    assert seen["overflow"] == 0
    assert len(seen["images"]) == 20  # seven plots for each of three runs, but the median has no weights
    assert all(300 <= shown <= width for shown in seen["images"])
    assert seen["answer"] < 500


def scored(test, signal, seed):
    return Scored(1 / (1 + np.exp(2 - signal * test.labels - np.random.default_rng(seed).normal(size=len(test)))), 0.2)


def findings(test, federated, local):
    found = analyse(federated, Baselines(federated, {"a": local}, {}), test, {"a": 10}, np.full(len(test), "a"))
    return found | {"model": "m", "aggregator": "g", "local": {}, "set_aside": []}


@pytest.mark.parametrize(
    ("ours", "theirs", "opening"),
    [(1.5, 0.3, "Yes"), (0.3, 1.5, "No:"), (1, 1, "There is no clear difference")],
)
def test_the_answer_follows_the_interval(ours, theirs, opening, dataset):
    test = dataset.cohort
    text = answer([findings(test, scored(test, ours, 0), scored(test, theirs, 1))])["Better?"]
    assert text.startswith(opening)
    assert f"AUROC {roc_auc_score(test.labels, scored(test, ours, 0).probabilities):.3f}" in text
    assert "Against pooling all rows in one place, there is no clear difference" in text


def test_a_handful_of_test_rows_gives_no_verdict(dataset):
    test = dataset.cohort.take(slice(60))
    assert answer([findings(test, scored(test, 9, 0), scored(test, -9, 1))])["Better?"].startswith(
        "This cannot be told"
    )


def test_the_bootstrap_is_paired_and_resamples_patients_not_rows(clinics):
    test = clinics.test
    first, second = scored(test, 1, 0), scored(test, 0.8, 1)

    def width(test, first, second):
        interval = findings(test, first, second)["differences"]["local_mean"]["brier"]
        return interval["high"] - interval["low"]

    differences = (first.probabilities - test.labels) ** 2 - (second.probabilities - test.labels) ** 2
    by_patient = np.bincount(test.patients, differences - differences.mean())
    assert width(test, first, second) == pytest.approx(2 * 1.96 * np.sqrt((by_patient**2).sum()) / len(test), rel=0.12)
    repeated = (Scored(np.tile(model.probabilities, 4), 0.2) for model in (first, second))
    assert width(Cohort.joined([test] * 4), *repeated) == pytest.approx(width(test, first, second))


def test_capture_recall_gap_and_net_benefit_by_hand(dataset):
    test = dataset.cohort
    model, ill = scored(test, 1, 0), dataset.cohort.labels == 1
    found, flagged = findings(test, model, model), model.probabilities >= 0.2
    top = model.probabilities.argsort()[::-1][: -(-len(test) // 10)]
    assert found["compared"]["federated"]["caught_top_10"] == pytest.approx(ill[top].sum() / ill.sum())
    assert found["decision"]["federated"][18] == pytest.approx(
        ((flagged & ill).sum() - (flagged & ~ill).sum() / 4) / len(test)
    )
    eligible = {name: rows & ill for name, rows in test.groups().items() if rows.sum() >= 100 and ill[rows].sum() >= 10}
    recalls = {name: flagged[rows].mean() for name, rows in eligible.items()}
    assert {
        group["group"]: group["federated"]["recall"] for group in found["groups"] if not group["suppressed"]
    } == pytest.approx(recalls)
    followed = model.probabilities >= np.sort(model.probabilities)[len(test) * 4 // 5]
    recalls = {name: followed[rows].mean() for name, rows in eligible.items()}
    gaps = [
        np.ptp([recall for name, recall in recalls.items() if name.startswith(trait)])
        for trait in ("sex", "race", "age")
    ]
    assert found["compared"]["federated"]["recall_gap"] == pytest.approx(np.mean(gaps))


def test_a_result_shows_itself_and_its_plots(clinics):
    result = simulate(clinics, rounds=3)
    assert list(result.table().index) == ["local (mean)", "federated", "pooled"]
    assert "SYNTHETIC" in result._repr_html_()
    assert result.weights().sum(axis=1).tolist() == pytest.approx([1, 1, 1])
    assert result.plot("calibration")._repr_png_().startswith(b"\x89PNG")
    # Three rounds of 244 named coefficients, from four clinics and back to them.
    assert 24 * 244 * 40 < result.metrics["cost"]["bytes"] < 24 * 244 * 100
