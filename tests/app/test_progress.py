"""What a long run shows. The clock is the test's own, and moves 10 seconds in each round."""

import re

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import us130_app
from us130_app.runtime import progress


@pytest.fixture
def slowly(monkeypatch):
    """A mean that takes 10 seconds."""
    now = [0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])

    def slowly(updates, weights):
        now[0] += 10
        return weights @ updates

    return slowly


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setattr("rich.console.Console.is_terminal", True)


@pytest.fixture(scope="module")
def wards(frame):
    return us130_app.partition(us130_app.load(frame[:400]), 3)


def test_a_script_on_a_terminal_shows_the_round_the_time_left_and_who_is_set_aside(wards, slowly, terminal, capsys):
    us130_app.simulate(wards, "logistic", slowly, rounds=6, attack="nan", baselines=False)
    output, errors = capsys.readouterr()
    label = "logistic: federated with slowly under nan"
    lines = [line.removeprefix(f"{label}: ") for line in errors.splitlines()]
    assert (output, lines[0].startswith("clinic_001 was set aside: "), "NaN" in lines[0]) == ("", True, True)
    assert lines[1:] == [f"round {done} of 6, about {60 - 10 * done} s left" for done in (1, 2, 4)]


def test_a_script_says_nothing_in_a_log_or_in_a_short_run(wards, slowly, capsys, request):
    us130_app.simulate(wards, "logistic", slowly, rounds=2, attack="nan", baselines=False)
    request.getfixturevalue("terminal")
    us130_app.simulate(wards, "logistic", rounds=2, attack="nan", baselines=False)
    assert capsys.readouterr() == ("", "")


def test_compare_and_tune_show_their_progress_too(wards, slowly, terminal, capsys):
    us130_app.compare(wards, "logistic", slowly, seeds=2, rounds=2, baselines=False)
    assert "federated with slowly (seed 0): round 1 of 2, about 10 s left" in capsys.readouterr().err
    us130_app.tune(wards, "logistic", slowly, grid={"client.lr": [0.1, 0.2]}, folds=2, rounds=1)
    assert "tuning logistic: run 1 of 4, about 30 s left" in capsys.readouterr().err


@pytest.mark.parametrize(("exchanges", "shown"), [(None, "round 2, after 20 s"), (4, "round 2 of 3, about 10 s left")])
def test_run_local_counts_its_exchanges(exchanges, shown, slowly, terminal, capsys):
    def train(session, value):
        for _ in range(3):
            session.send("slowly", {"n_samples": 1, "vector": np.array([value])})

    us130_app.run_local(train, [1.0, np.nan, 3.0], {"slowly": slowly}, exchanges=exchanges)
    errors = capsys.readouterr().err
    assert (f"run_local: {shown}\n" in errors, errors.count("run_local: clinic_002 was set aside")) == (True, 1)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_command_names_five_clinics_as_text_and_ends_its_bar(is_terminal, slowly, monkeypatch, capsys):
    monkeypatch.setattr("rich.console.Console.is_terminal", is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress.progress(command=True) as shown:
        shown("[red]first", 4, 4)
        shown("second", 0, 100, "round")
        slowly(np.ones(1), np.ones(1))
        shown("second", 5, 100, "round", {f"[b]{number}": "bad\x07" for number in range(9)})
    errors = capsys.readouterr().err
    assert re.findall(r"\[b\](\d) was set aside: bad", errors) == list("01234")
    assert (errors.count("Further clinics"), "\x07" in errors, "[red]first" in errors) == (1, False, True)
    assert ("round 5 of 100, about 3 min left" in errors, "done" in errors) == (True, is_terminal)


def test_a_slow_start_does_not_set_the_pace(monkeypatch, capsys):
    with progress.progress(command=True) as shown:
        start = progress.monotonic()
        for done, seconds in enumerate([0, 60, 65, 96]):
            monkeypatch.setattr(progress, "monotonic", lambda seconds=seconds: start + seconds)
            shown("training", done, 50, "round")
    assert re.findall("about (.*) left", capsys.readouterr().err) == ["49 min", "14 min"]


def test_run_tells_of_a_clinic_that_is_set_aside_while_it_trains(us130, frame, no_plots):
    frame[:400].to_csv("rows.csv", index=False)
    code, _, errors = us130("run", "--data", "rows.csv", "--rounds", 1, "--attack", "nan", "--no-baselines")
    assert (code, errors.count("clinic_001 was set aside")) == (0, 1)


def test_a_notebook_draws_over_one_output_and_empties_it():
    code = """
import numpy as np, logging, us130_app
from us130_app.runtime import progress
logging.disable()
now = [0]
progress.monotonic = lambda: now[0]
def slowly(updates, weights):
    now[0] += 10
    return weights @ updates
def train(session, value):
    for _ in range(3):
        session.send("slowly", {"n_samples": 1, "vector": np.array([value])})
_ = us130_app.run_local(train, {"a": 1.0, "<b>": np.nan}, {"slowly": slowly}, exchanges=4)
"""
    drawn = []

    class Client(NotebookClient):
        def process_message(self, message, *rest):
            if message["msg_type"].endswith("display_data"):
                drawn.append(dict(message["content"]["data"]))
            return super().process_message(message, *rest)

    notebook = Client(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])).execute()
    assert [output["data"]["text/plain"] for output in notebook.cells[0].outputs] == [""]
    statuses = [one["text/plain"].partition("\n")[0].removeprefix("run_local: ") for one in drawn]
    assert statuses == ["round 1 of 3, about 20 s left", "round 2 of 3, about 10 s left", "done", ""]
    assert '<progress value="1" max="3">' in drawn[0]["text/html"]
    assert "&lt;b&gt; was set aside" in drawn[0]["text/html"]
