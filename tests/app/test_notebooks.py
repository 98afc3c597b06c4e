"""The notebooks and their solutions run in a real kernel. They share one, because its imports are slow."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook


def number(path):
    return path.name.split("_")[0]


NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"), key=lambda path: int(number(path)))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

#: GitHub and JupyterLab render Markdown inside `<details>` only after an empty line.
SOLUTION = re.compile(
    r"<details>\n<summary>Solution</summary>\n\n```python\n(.+?)\n```\n\n\w.+\n\n</details>", re.DOTALL
)

#: A notebook must not live on an earlier one's names or patches, nor miss a warning that an earlier one has used up.
AFRESH = """
import os, unittest.mock, warnings
unittest.mock.patch.stopall()
with warnings.catch_warnings():
    pass  # leaving the block makes Python forget which warnings it has shown
os.chdir({folder!r})
%reset -f
"""

#: The solutions train many models, and two rounds of each are enough to show that their code runs.
FEW_ROUNDS = """
def shorten_training(name):
    import unittest.mock, us130_app
    train = getattr(us130_app, name)
    unittest.mock.patch(f"us130_app.{name}", lambda *given, **named: train(*given, **named | {"rounds": 2})).start()

shorten_training("simulate")
shorten_training("compare")
"""

#: By notebook, what its text says of its cells, as expressions in their variables. `auroc` is of a result.
CLAIMS = {
    "1": ['[line["accepted"] for line in reply["report"]["clients"]] == [True] * 5 + [False]'],
    "2": ["np.abs(pooled - by_age).max() < 1e-6", 'figures["boosting"]["exchanges"] == 59'],
    "3": [
        'drift.iloc[:, 1]["FedAvg"] > 1.3 * drift.iloc[:, 1]["FedAvg, on like clinics"]',
        '(skewed.by_clinic()["observed_expected"].unstack() - 1).abs().mean()[["adapted", "federated"]].idxmin()'
        ' == "adapted"',
    ],
    "4": [
        '[rule for rule, run in results["sign-flip"].items() if auroc(run) < 0.55] == ["mean"]',
        'results["sign-flip"]["multi_krum"].weights().iloc[:, :2].sum().sum() == 0',
        'screened["no attack", "warn"].model.to_json() == screened["no attack", "drop"].model.to_json()',
        '[run.metrics["suspects"] for run in screened.values()] == [[], [], ["clinic_001"], ["clinic_001"]]',
        'auroc(screened["sign-flip", "drop"]) > auroc(screened["sign-flip", "warn"]) + 0.03',
    ],
    "5": [
        '[name for name, run in results.items() if run.metrics["federated"]["mean_probability"] > 0.16] == ["mean"]',
        'explain(results["fedcrf"]).notna().any().all()',
    ],
    "6": [
        'abs(auroc(result) - result.metrics["pooled"]["auroc"]) < 0.02',
        'shares.loc[rates.idxmax(), "weight under fair"] > 1.5 * shares.loc[rates.idxmax(), "share of the rows"]',
        'shares.loc[rates.idxmin(), "weight under fair"] < 0.5 * shares.loc[rates.idxmin(), "share of the rows"]',
        "auroc(beaten) < 0.55",
    ],
    "7": [
        "abs(auroc(after) - auroc(before)) < 0.01",
        "auroc(leaky) > auroc(honest) + 0.2",
        '(honest.metrics["leaks"], leaky.metrics["leaks"]) == ([], ["stays"])',
    ],
    "8": [
        'found["plain payloads"] > 0 == found["masked payloads"] == found["all but one, added up"]',
        'found["the total"] == 0',
        "np.abs(secure_coefficients - coefficients).max() < 1e-6",
    ],
    "9": [
        "[round(age) for age in toy.values()] == [68, 60]",
        "sent == {name: round(len(rows) ** 0.5) for name, rows in clinics.readable.items()}",
        'comparison.differences()["verdict"].tolist() == ["no clear difference"] * 2',
        "by_seed.shape == (3, 3) and by_seed.stack().is_unique",
        """'default: FEDNOVA' in (folder / "nova-tool/app.yml").read_text()""",
    ],
    "10": [
        "abs(flattery[1]) < 1e-9 and 0.01 < flattery[16] < 0.02",
        'gains.loc["one split", "gain"].isna().any() and gains.loc["3 folds", "gain_low"].notna().all()',
        'stopped.metrics["best_round"] < stopped.metrics["cost"]["rounds"] < 50',
        '(wards.iloc[:, 0].idxmax(), wards.iloc[:, 1].idxmin()) == ("lookup table", "lookup table")',
        '(wards.loc["Rate"] - wards.loc["no ward"]).abs().max() < 0.01',
    ],
    "11": [
        '((effects["ci_low"] < [1.5, 0.7]) & (effects["ci_high"] > [1.5, 0.7])).all()',
        'risks["risk"].sort_values().index.tolist() == ["South", "global", "North"]',
        'np.ptp(risks["hazard_ratio"]) < 1e-9 and shipped.task.kind == "survival"',
    ],
}
#: The same for the solutions, as far as it shows in two rounds on few rows.
SOLUTION_CLAIMS = {
    "1": ['(aurocs["5 clinics"] - aurocs["30 clinics"]).idxmax() == "local (mean)"'],
    "4": ["(run.weights().iloc[:, :3].sum(axis=1) > 0).all()"],
    "5": ['table.iloc[0]["weight under fedcrf"] < 0.8 * table.iloc[0]["weight under mean"]'],
    "6": [
        'defended.weights()[defended.metrics["attack"]["clinics"]].eq(0).all().all()',
        "auroc(defended) > auroc(beaten) + 0.05",
    ],
    "9": ['rematch.differences()["verdict"].item() != "better"'],
    "10": ['(found.loc["Rate"] - found.loc["no ward"] > 0.05).all()'],
    "11": ['pooled.model.predict(patient.assign(age=65))["hazard_ratio"].item() > 1'],
}


def checks(claims):
    """A cell that fails, and names the claims that do not hold."""
    return new_code_cell(
        'auroc = lambda result: result.metrics["federated"]["auroc"]\n'
        f"untrue = [claim for claim in {claims!r} if not eval(claim, globals())]\n"
        "assert not untrue, untrue"
    )


@pytest.fixture(scope="module")
def run_cells(tmp_path_factory):
    """A function that runs cells in the kernel, and returns their outputs."""
    variables = os.environ | {"US130_ROWS": "4000", "US130_CACHE": str(tmp_path_factory.mktemp("cache"))}
    variables.pop("US130_DATA", None)
    client = NotebookClient(new_notebook())

    def run(cells):
        client.nb = new_notebook(cells=cells)
        for index, cell in enumerate(cells):
            client.execute_cell(cell, index)
        return [output for cell in cells for output in cell.get("outputs", [])]

    with client.setup_kernel(env=variables):
        yield run


@each_notebook
def test_every_exercise_is_followed_by_a_folded_solution(path):
    parts = []
    for cell in nbformat.read(path, as_version=4).cells:
        if cell.cell_type == "markdown":
            parts += ["exercise" for _ in re.finditer(r"^#+ Exercise", cell.source, re.MULTILINE)]
            if SOLUTION.fullmatch(cell.source):
                parts.append("solution")
    assert parts == ["exercise", "solution"] * max(parts.count("exercise"), 1)


@each_notebook
def test_a_change_of_partition_is_announced(path):
    """Otherwise a reader puts the change in the figures down to whatever else the cell changes."""
    first, text = None, ""
    for cell in nbformat.read(path, as_version=4).cells:
        text += cell.source if cell.cell_type == "markdown" and not SOLUTION.fullmatch(cell.source) else ""
        for count, scheme in re.findall(r'partition\(data, (\w+)(?:, "([\w-]+)")?\)', cell.source):
            first = first or scheme or "iid"
            assert count == "1" or (scheme or "iid") == first or f'`"{scheme or "iid"}"`' in text


@each_notebook
def test_a_notebook_is_stored_clean_runs_quietly_and_shows_what_its_text_says(path, run_cells, tmp_path, request):
    if "TEST_MODE" in path.read_text(encoding="utf-8"):
        request.getfixturevalue("test_mode_lock")
    cells = nbformat.read(path, as_version=4).cells
    assert not any(cell.get("outputs") for cell in cells)
    run_cells([new_code_cell(AFRESH.format(folder=str(tmp_path)))])
    outputs = run_cells(cells)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    run_cells([checks(CLAIMS[number(path)]), new_code_cell(FEW_ROUNDS)])
    for solution in filter(None, (SOLUTION.fullmatch(cell.source) for cell in cells)):
        shown = run_cells([new_code_cell(solution[1])])
        assert shown, "a solution must show something"
        outputs += shown
    run_cells([checks(SOLUTION_CLAIMS.get(number(path), []))])
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert list(tmp_path.iterdir()) == []
