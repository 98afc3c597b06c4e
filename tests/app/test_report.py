import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import logit
from sklearn.metrics import roc_auc_score, roc_curve

from clients.errors import InputError
from clients.learners.linear.averaged import Linear
from clients.messages import checked
from clients.model.model import Calibration, Model
from clients.tasks.cohort import Cohort
from us130_app import simulate
from us130_app.cli.comparing import compare
from us130_app.cli.scenario import Scenario
from us130_app.evidence.analysis import Baselines, Scored
from us130_app.evidence.curves import FALSE_POSITIVE_RATES, calibration_slope, roc
from us130_app.evidence.evidence import Evidence
from us130_app.evidence.findings import Findings
from us130_app.report.answer import answer


@pytest.fixture(scope="module")
def folder(frame, tmp_path_factory):
    out = tmp_path_factory.mktemp("compare")
    frame.to_csv(out / "rows.csv")
    scenario = Scenario(str(out / "rows.csv"), None, 3, None)
    compare(scenario, ["logistic,logistic-exact"], ["median", "linear"], [], 2, None, [], False, out, rounds=4)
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
    probe = """const page = frames[0].document, root = page.documentElement;
        const folded = {height: root.scrollHeight, shown: [...page.images].filter(one => one.checkVisibility()).length};
        folded.figures = page.querySelector('.phone-fold table').checkVisibility();
        page.querySelectorAll('details').forEach(fold => fold.open = true);
        document.title = JSON.stringify({
        hidden: [...page.querySelectorAll('.scroll')].filter(box => {
            box.scrollLeft = 9999;
            const left = one => one.getBoundingClientRect().left;
            return left(box.querySelector('tbody tr > *')) < left(box) - 1 }).length,
        overflow: root.scrollWidth - root.clientWidth,
        images: [...page.images].map(image => image.naturalWidth && image.width),
        answer: page.querySelector('dd').getBoundingClientRect().top, ...folded})"""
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
    assert seen["hidden"] == 0, "a table's first column stays in view"
    # Three lead the page, and each run has six in its fold; no run's weights change.
    assert (seen["shown"], len(seen["images"])) == (3, 3 + 3 * 6)
    assert seen["height"] < 3.5 * (700 if width > 1000 else 844), "screens of a laptop, or of a phone"
    assert seen["figures"] == (width > 1000)
    assert all(300 <= shown <= width for shown in seen["images"])
    assert seen["answer"] < 500


def test_the_pages_counts_are_those_of_by_clinic(folder):
    content, page = json.loads((folder / "report.json").read_text()), (folder / "report.html").read_text()
    gains = [
        [clinic["federated"]["against_local"]["auroc"] for clinic in run["by_clinic"].values()]
        for run in content["runs"]
    ]
    counts = [(sum(one["low"] > 0 for one in own), sum(one["high"] < 0 for one in own)) for own in gains]
    table = re.search(r'(?s)<table id="counts">.*?</table>', page)[0]
    assert re.findall(r"</th><td>(\d)</td><td>(\d)</td>", table) == [(str(won), str(lost)) for won, lost in counts]
    assert content["runs"][0].keys() >= Findings.__required_keys__
    assert content["runs"][0].keys() <= {*Findings.__annotations__, "auroc"}  # `lead` stands under its own name too


def test_compare_runs_each_attack_on_the_models_that_it_fits(us130, frame, tmp_path, no_plots):
    frame[:1500].to_csv("rows.csv")
    common = "compare --data rows.csv --clinics 2 --rounds 2 --out c --models"
    code, output, _ = us130(*f"{common} svm,logistic-exact --attack none,sign-flip --attack nan,false-loss".split())
    runs = json.loads((tmp_path / "c/report.json").read_text())["runs"]
    assert [(run["model"], run["attack"] and run["attack"]["kind"], bool(run["set_aside"])) for run in runs] == [
        ("svm", None, False),
        ("svm", "sign-flip", False),
        ("svm", "nan", True),
        ("logistic-exact", None, False),
        ("logistic-exact", "sign-flip", False),
        ("logistic-exact", "nan", True),
        ("logistic-exact", "false-loss", False),
    ]
    assert runs[1]["federated"]["auroc"] < runs[0]["federated"]["auroc"] - 0.05
    assert (code, "Not run: false-loss is a lie in the payloads of logistic-exact" in output) == (0, True)
    assert "Warning for svm (linear_svm) under sign-flip: the global model is no better than chance" in output
    line = re.search(r"<tr><th>svm \(linear_svm\)</th>.*?</tr>", (tmp_path / "c/report.html").read_text(), re.DOTALL)[0]
    assert re.findall(r'"interval">([\d.]+)', line) == [f"{run['federated']['auroc']:.3f}" for run in runs[:3]]
    standings = re.search(r'(?s)<table id="standings">.*?</table>', (tmp_path / "c/report.html").read_text())[0]
    assert re.findall(r"</th><td>([\d.]+)", standings) == [f"{run['federated']['auroc']:.4f}" for run in runs]
    # Each attack has its own best run, and one that is alone under its attack has no rival.
    best = json.loads((tmp_path / "c/report.json").read_text())["answer"]["Which is best?"]
    assert re.findall(r"Under ([\w -]+),", best) == ["no attack", "sign-flip", "nan"]
    assert "no attack 'typo'" in us130(*f"{common} svm --attack nan,typo".split())[2]
    assert "sends none" in us130(*f"{common} logistic-exact --attack nan,noise".split())[2]


def test_the_roc_curve_and_the_calibration_slope_are_the_oracles(clinics):
    test = clinics.test
    risks = scored(test, 1, 0).probabilities.round(2).clip(0.01)  # with ties
    false_alarms, recalls, _ = roc_curve(test.labels, risks)
    np.testing.assert_allclose(roc(risks, test.labels), np.interp(FALSE_POSITIVE_RATES, false_alarms, recalls))
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": test.patients, "use_correction": False}}
    fit = sm.Logit(test.labels, sm.add_constant(logit(risks))).fit(disp=False, **clustered)
    slope = calibration_slope(risks, test.labels, test.patients)
    assert list(slope.values()) == pytest.approx([fit.params[1], *fit.conf_int()[1]], abs=1e-4)
    for useless in (np.full(len(test), 0.1), 0.1 + test.labels / 2):
        assert calibration_slope(useless, test.labels, test.patients) is None


def test_the_interval_of_auroc_is_as_wide_as_delongs(dataset):
    test = dataset.cohort.take(np.unique(dataset.cohort.patients, return_index=True)[1])
    model = scored(test, 1, 0)
    outranks = model.probabilities[test.labels == 1, None] > model.probabilities[test.labels == 0]
    error = np.sqrt(sum(outranks.mean(axis).var() / outranks.shape[1 - axis] for axis in (0, 1)))
    found = findings(test, model, model)["auroc"]["federated"]
    assert found["value"] == pytest.approx(outranks.mean())
    assert found["high"] - found["low"] == pytest.approx(2 * 1.96 * error, rel=0.12)


def scored(test, signal, seed):
    return Scored(1 / (1 + np.exp(2 - signal * test.labels - np.random.default_rng(seed).normal(size=len(test)))), 0.2)


def findings(test, federated, local):
    """Of one clinic that has all the rows. The model gives only the shift and the drivers."""
    flat = checked(Linear, {"weights": [0.0] * len(test.task.column_names), "bias": 0.0})
    model = Model("m", flat, checked(Calibration, {"slope": 1.0, "intercept": 0.0, "threshold": 0.2}))
    evidence = Evidence(
        model, {"a": test}, test, np.full(len(test), "a"), federated, Baselines(federated, {"a": local}, {})
    )
    log = {"model": "m", "aggregator": "g", "attack": None, "set_aside": []}
    return evidence.findings(evidence.metrics(log), {})


@pytest.mark.parametrize(
    ("ours", "theirs", "opening"),
    [(1.5, 0.3, "Yes"), (0.3, 1.5, "No:"), (1, 1, "There is no clear difference")],
)
def test_the_answer_follows_the_interval(ours, theirs, opening, dataset):
    test = dataset.cohort
    text = answer([findings(test, scored(test, ours, 0), scored(test, theirs, 1))])["Better?"]
    assert text.startswith(opening)
    assert f"AUROC {roc_auc_score(test.labels, scored(test, ours, 0).probabilities):.3f}" in text
    assert text.count(". ") <= 1


def test_runs_that_disagree_are_named_with_the_commonest_verdict_first(dataset):
    test = dataset.cohort
    runs = [findings(test, scored(test, signal, 0), scored(test, 1, 1)) for signal in (0.2, 2, 1.8)]
    named = [run | {"aggregator": name} for run, name in zip(runs, "abc", strict=True)]
    assert answer(named)["Better?"].startswith("Yes for b and c; no for a. ")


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


def test_the_methods_follow_the_settings_and_plots_are_saved_unless_a_sentence_does(clinics, tmp_path):
    result = simulate(
        clinics, "svm", "trimmed_mean", options={"trim": 2}, rounds=1, seed=3, attack="noise", baselines=False
    )
    text = result.methods()
    for setting in (
        "svm was trained for 1 round ",
        "trimmed_mean and seed 3",
        "trim=2",
        "5 clinics",
        "standard normal noise",
    ):
        assert setting in text
    assert "pooled" not in text
    files = result.save_plots(tmp_path / "slides", "svg")
    assert (
        {"roc", "calibration"}
        <= {file.stem for file in files}
        <= {"roc", "calibration", "decision", "recall", "drivers", "adapted"}
    )
    assert all("synthetic data" in file.read_text() for file in files)
    with pytest.raises(InputError, match="png, svg or pdf"):
        result.save_plots(tmp_path, "exe")
