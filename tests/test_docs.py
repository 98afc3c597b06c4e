"""The docs against the code. Run as a script, it rewrites docs/options.md."""

import re
import shlex
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import aggregators
from aggregators.payloads.limits import Limits
from clients.learners.catalogue import LEARNERS
from us130_app.cli.commands import learner_option_lines, option_lines

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def options_page():
    def table(header, rows):
        return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *rows])

    def cells(option, default, meaning):
        return [f"`{option}`", {"True": "true", "False": "false"}.get(default, default), meaning.replace("|", "\\|")]

    def grouped(lines_by_name):
        users = defaultdict(list)
        for name, lines in lines_by_name.items():
            for line in lines:
                users[tuple(line)].append(name)
        dense = [name for name in lines_by_name if isinstance(made.get(name), aggregators.DenseAggregator)]
        for line, names in users.items():
            rest = [name for name in names if name not in dense]
            shown = ["every dense one", *rest] if dense and set(dense) <= set(names) else names
            yield [*cells(*line), "all" if len(names) == len(lines_by_name) else ", ".join(shown)]

    made = {name: aggregators.create(name) for name in aggregators.names()}
    servers = {name: option_lines(one.settings_for({}).parts) for name, one in made.items()}
    servers = {name: [[o, "mean" if o == "rule" else d, m] for o, d, m in lines] for name, lines in servers.items()}
    learners = {name: learner_option_lines(kind) for name, kind in LEARNERS.items()}
    header = ["option", "default", "meaning", "for"]
    return (
        "# Options\n\n"
        "Set an aggregator's option with `--option trim=2`, and a learner's with `--option client.lr=0.1`. "
        "In Python, pass\n`options={...}` to `simulate`. `us130 list NAME` shows the options of one model or "
        "aggregator.\n`python tests/test_docs.py` generates this page from the code.\n\n"
        "## Aggregators\n\nPin them in the constructor, or let a majority of the payloads set them in `options`. "
        "A robust rule's own name fixes `rule`.\nOur clients ask for their own `lr`, `beta1`, `tau`, `horizon`, `l2`, "
        "`momentum`, `lipschitz`,\n`exchanges` and `seed`; a run's `settings.json` has the values.\n\n"
        f"{table(header, grouped(servers))}\n## Learners\n\n{table(header, grouped(learners))}\n"
        "## Limits\n\nOnly the constructor sets these. Each is the most that is allowed.\n\n"
        f"{table(header[:3], [cells(*line) for line in option_lines([Limits()])])}"
    )


def test_the_options_page_is_current():
    assert (ROOT / "docs/options.md").read_text() == options_page(), "run python tests/test_docs.py"


def test_the_reference_lists_exactly_the_registered_names():
    rows = (ROOT / "docs/payloads.md").read_text().partition("|---|---|---|\n")[2].partition("\n\n")[0].splitlines()
    listed = [name for row in rows for name in re.findall(r"`(\w+)`", row.split("|")[1])]
    assert sorted(listed) == sorted(aggregators.names())
    assert f"all {len(listed)} aggregators" in PAGES[0].read_text()


def test_the_readme_lists_every_page():
    manual = PAGES[0].read_text().partition("## The manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], file


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs(page, us130, frame, tmp_path, monkeypatch, no_plots):
    text = page.read_text()
    frame.to_csv(tmp_path / "rows.csv", index=False)
    monkeypatch.setenv("US130_DATA", str(tmp_path / "rows.csv"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            if file := re.match(r"# (\w+)\.py\n", code):  # a team's file, which the page's commands name
                (tmp_path / f"{file[1]}.py").write_text(code)
                monkeypatch.delitem(sys.modules, file[1], raising=False)
            exec(code, {"__name__": "example"})
        for command in re.findall(r"^us130 (.*)", code, re.MULTILINE) if language == "sh" else ():
            assert us130(*shlex.split(command))[0] == 0, command


if __name__ == "__main__":
    (ROOT / "docs/options.md").write_text(options_page())
