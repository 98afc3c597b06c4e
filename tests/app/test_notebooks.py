"""The notebooks and their solutions run in a real kernel. They share one, because its imports are slow."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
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
def shorten_training():
    import unittest.mock, us130_app
    simulate = us130_app.simulate
    unittest.mock.patch("us130_app.simulate", lambda *given, **named: simulate(*given, **named | {"rounds": 2})).start()

shorten_training()
"""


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
def test_a_notebook_is_stored_clean_and_runs_quietly_with_its_plots_and_solutions(path, run_cells, tmp_path, request):
    if "TEST_MODE" in path.read_text(encoding="utf-8"):
        request.getfixturevalue("test_mode_lock")
    cells = nbformat.read(path, as_version=4).cells
    assert not any(cell.get("outputs") for cell in cells)
    run_cells([new_code_cell(AFRESH.format(folder=str(tmp_path)))])
    outputs = run_cells(cells)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    run_cells([new_code_cell(FEW_ROUNDS)])
    for solution in filter(None, (SOLUTION.fullmatch(cell.source) for cell in cells)):
        shown = run_cells([new_code_cell(solution[1])])
        assert shown, "a solution must show something"
        outputs += shown
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert list(tmp_path.iterdir()) == []
