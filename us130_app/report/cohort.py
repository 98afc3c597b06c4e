"""The cohort table: from the clinics' sums to what may be shown, and how far the clinics differ."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from aggregators.kernels.devices import Array
from clients.model.merges import Merges
from clients.tasks.cohort import Cohort
from clients.tasks.features import MISSING, Category, Number
from clients.tasks.task import Task
from us130_app.evidence.life_tables import curves
from us130_app.evidence.quartiles import grid, quartiles
from us130_app.evidence.suppression import SMALL, hidden_cells, hidden_means

OVERALL, RECORDED = "overall", "recorded"
#: The usual bound for a standardized difference that is small but matters.
NOTABLE = 0.2
_NAMED = 5
Json = dict[str, Any]


def _levels(names: list[str], counts: Array, small: int) -> list[Json]:
    """One line for each level that may occur. `counts` has the overall column first; None stands for hidden."""
    # The overall column on its own is the table of a single clinic.
    hidden = hidden_cells(counts, small) if counts.shape[1] > 1 else hidden_cells(counts[:, [0, 0]], small)[:, :1]
    shown = np.where(hidden, np.array(None), counts.astype(object)).tolist()
    return [{"level": name, "counts": line} for name, line in zip(names, shown, strict=True) if line[0] != 0]


def _moments(feature: Number, recorded: Array, hidden: Array, moments: Array, hides_a_count: bool) -> Json:
    totals, squares = moments.T
    scaled = totals / np.maximum(recorded, 1)
    means = feature.centre + feature.unit * scaled
    deviations = feature.unit * np.sqrt((squares - totals * scaled).clip(0) / np.maximum(recorded - 1, 1))
    spread = feature.unit if hidden[0] or deviations[0] < 1e-6 * feature.unit else deviations[0]
    # A mean is a total over a count, and its digits could give back both. So a hidden count costs one more digit.
    decimals = (1 if hides_a_count else 2) - int(np.floor(np.log10(spread)))
    means, deviations = (
        np.where(hidden, np.array(None), (values.round(decimals) + 0.0).astype(object))  # adding 0 turns -0 into 0
        for values in (means, deviations)
    )
    return {"means": means.tolist(), "deviations": deviations.tolist(), "decimals": max(decimals, 0)}


def _gaps(variable: Json, rows: list[int], inflation: Array) -> Iterator[tuple[float, float, int, str]]:
    """Each shown cell's distance from the overall figure, in standard deviations and in standard errors.

    They use no hidden figure, so they cannot give one away. One patient with many rows, or a rare level, can make a
    large gap by chance. So the error takes the larger of the two spreads, and each column's `inflation` of variance.
    """
    for line in variable["levels"]:
        counts, sizes = line["counts"], rows
        if line["level"] == RECORDED and "means" in variable:
            figures, spreads, level = variable["means"], variable["deviations"], "mean"
            sizes = [size if count is None else count for count, size in zip(counts, rows, strict=True)]
        else:
            figures = [None if count is None else count / size for count, size in zip(counts, rows, strict=True)]
            spreads, level = [share and (share * (1 - share)) ** 0.5 for share in figures], line["level"]
        for place, (figure, spread, size) in enumerate(zip(figures, spreads, sizes, strict=True)):
            if spreads[0] and figure is not None and size < sizes[0]:
                error = max(spread, spreads[0]) * (inflation[place] * (1 / size - 1 / sizes[0])) ** 0.5
                yield (figure - figures[0]) / spreads[0], (figure - figures[0]) / error, place, level


def _add_differences(variables: list[Json], columns: list[str], rows: list[int], inflation: Array) -> None:
    """A large table has some large gaps by chance, so the 5% of false alarms is shared among all of its cells."""
    gaps = [list(_gaps(variable, rows, inflation)) for variable in variables]
    bound = -ndtri(0.025 / max(sum(map(len, gaps)), 1))
    for variable, own in zip(variables, gaps, strict=True):
        found: list[Json] = [
            {
                "value": gap,
                "clinic": columns[place],
                "level": level,
                "notable": bool(abs(gap) >= NOTABLE and abs(z) > bound),
            }
            for gap, z, place, level in own
        ]
        # The two levels of a yes-or-no variable have the same gap, and the later one is the yes.
        found.sort(key=lambda one: (one["notable"], round(abs(one["value"]), 9)))
        variable["difference"] = found[-1] if found else None


def _summary(variables: list[Json]) -> str:
    compared = [variable for variable in variables if variable["difference"]]
    if not compared:
        return "The table cannot show how far the clinics differ."
    notable = [variable for variable in compared if variable["difference"]["notable"]]
    if not notable:
        return f"No clinic lies clearly, and {NOTABLE} standard deviations or more, from the overall figures."
    notable.sort(key=lambda variable: -abs(variable["difference"]["value"]))
    named = [
        "{title} ({level}: {value:+.2f} at {clinic})".format(title=variable["title"], **variable["difference"])
        for variable in notable[:_NAMED]
    ]
    return (
        f"The clinics clearly differ in {len(notable)} of {len(variables)} variables. "
        f"In standard deviations from the overall figure, the most in: {'; '.join(named)}."
    )


def _columns(clinics: Collection[str]) -> list[str]:
    """A clinic may itself be called "overall", and two columns must not have one name."""
    renamed = OVERALL
    while renamed in clinics:
        renamed += " (clinic)"
    return [OVERALL, *(renamed if name == OVERALL else name for name in clinics)]


def _level_names(feature: Category, merges: Merges) -> list[str]:
    moves = merges.levels.get(feature.column, {})
    return [" + ".join([level, *(rare for rare in moves if moves[rare] == level)]) for level in feature.levels]


def outcome_as_number(task: Task) -> Number | None:
    """An outcome that is a number is described as a feature is."""
    scale = task.target.centre_and_unit
    return Number(task.outcome, task.words.question, *scale) if scale else None


def _curves(task: Task, tables: Mapping[str, Array]) -> Json | None:
    """`tables` has each column's life tables."""
    nobody = Cohort.empty(task)
    if not (empty := task.target.life_table(nobody.outcomes)):
        return None
    columns = {name: own[0] for name, own in tables.items()}
    groups = dict(zip(nobody.groups(occurring=False), tables[OVERALL][1:], strict=True))
    panels = {"By clinic" if len(columns) > 1 else "All clinics": columns}
    for column in task.groups:
        lines = {name: groups[name] for name in nobody.groups(False, [column])}
        panels[f"By {column}"] = {OVERALL: columns[OVERALL], **lines}
    return curves(str(task.target.time), empty[0], panels)


def tabulate(
    task: Task, total: Mapping[str, Array], clinics: Mapping[str, Mapping[str, Array]], merges: Merges, min_cell: int
) -> Json:
    """Each list in the result has one item for each of its `columns`: the overall one, and then the clinics.

    `total` and each of `clinics` hold these sums:

    - `counts`: of the outcome's no and yes, and then feature by feature of a category's levels, or of a number's
      recorded and missing values. An outcome that is a number has all rows under no, and is the first feature.
    - `moments`: for each feature, the sum of (x - centre) / unit, and of its square.
    - `unusual`: for each feature, how many values differ from the clinic's commonest, counted up to what is small.
    - `clinics`: 1 for each.
    - `histogram N`: of the number in place N of the features, on its `grid`.
    - `patients`: their number, and the sum of the squares of their numbers of rows.
    - `life tables`, if the outcome has them: of all rows, and then of each group.
    """
    sums, columns = [total, *clinics.values()], _columns(clinics)
    small = max(SMALL, min_cell)
    counts = np.column_stack([one["counts"] for one in sums])
    rows, start = counts[:2].sum(axis=0).tolist(), 2
    features, variables = list(task.features), []
    if number := outcome_as_number(task):
        features.insert(0, number)
    else:
        title = task.words.question if task.target.has_classes else f"an event ({task.outcome})"
        variables.append({"title": title, "column": task.outcome, "levels": _levels(["no", "yes"], counts[:2], small)})
    for place, feature in enumerate(features):
        names = _level_names(feature, merges) if isinstance(feature, Category) else [RECORDED, MISSING]
        own, start = counts[start : start + len(names)], start + len(names)
        if feature.column in merges.numbers:
            continue
        variable: Json = {"title": feature.title, "column": feature.column, "levels": _levels(names, own, small)}
        if isinstance(feature, Number):
            hides_a_count = any(None in line["counts"] for line in variable["levels"])
            unusual, moments = (np.array([one[name][place] for one in sums]) for name in ("unusual", "moments"))
            hidden = hidden_means(own[0], unusual, small)
            variable |= _moments(feature, own[0], hidden, moments, hides_a_count)
            # Joined bins hold `min_cell` patients each, so a clinic needs four of them to show its quarters.
            hidden = hidden | (own[0] < [4 * min_cell * one["clinics"] for one in sums])
            variable["quartiles"] = [
                None if is_hidden else quartiles(one[f"histogram {place}"], grid(feature))
                for one, is_hidden in zip(sums, hidden, strict=True)
            ]
        variables.append(variable)
    patients, squares = np.column_stack([one["patients"] for one in sums])
    # If each patient's rows were all alike, the variance of a mean would grow by this factor.
    _add_differences(variables, columns, rows, squares / rows)
    tables = {name: one["life tables"] for name, one in zip(columns, sums, strict=True) if "life tables" in one}
    return {
        **({"curves": _curves(task, tables)} if tables else {}),
        "columns": columns,
        "row": task.words.row,
        "rows": rows,
        "patients": patients.tolist(),
        "knows_patients": task.patient is not None,
        "small": small,
        "min_cell": min_cell,
        "merged": merges.in_words(task),
        "notable": NOTABLE,
        "variables": variables,
        "summary": _summary(variables),
    }


def as_frame(cohort: Json) -> pd.DataFrame:
    """One row for each level and column. A hidden figure is an empty cell."""
    lines = []
    for variable in cohort["variables"]:
        for line in variable["levels"]:
            for place, (clinic, rows, count) in enumerate(
                zip(cohort["columns"], cohort["rows"], line["counts"], strict=True)
            ):
                has_mean = "means" in variable and line["level"] == RECORDED
                moments = [variable[name][place] if has_mean else None for name in ("means", "deviations")]
                is_number = "quartiles" in variable and line["level"] == RECORDED
                first, median, third = (is_number and variable["quartiles"][place]) or [None] * 3
                share = None if count is None else count / rows
                lines.append(
                    [variable["column"], line["level"], clinic, rows, count, share, *moments, median, first, third]
                )
    return pd.DataFrame(
        lines,
        columns=["feature", "level", "clinic", "rows", "count", "share", "mean", "sd", "median", "q1", "q3"],
        dtype=object,
    )
