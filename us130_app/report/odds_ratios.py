"""Which effects, such as odds ratios, a reader is shown, and with which interval."""

from collections.abc import Iterable, Mapping
from typing import Any

from clients.tasks.feature_parts import MISSING
from us130_app.evidence.findings import effect_keys, terms_of

_CLUSTERED = ("standard_error", "ci_low", "ci_high")


def clearest(lines: Iterable[Mapping[str, Any]], count: int) -> list[dict[str, Any]]:
    """The lines of the table that lie most errors from no effect, with the clustered figures in the plain ones' place.

    An empty cell is None. A model without clustered errors keeps its plain ones. A level for what is not recorded
    is left out, since it may only stand in for a clinic that never records it.
    """
    known = []
    for line in lines:
        clustered = {name: line[f"clustered_{name}"] for name in _CLUSTERED} if line["clustered_standard_error"] else {}
        shown = {**line, **clustered}
        if (
            shown["standard_error"]
            and None not in (shown["ci_low"], shown["ci_high"])
            and f": {MISSING} (vs " not in line["feature"]
        ):
            known.append(shown)
    return sorted(known, key=lambda line: -abs(line["coefficient"] / line["standard_error"]))[:count]


def effects_of(run: Mapping[str, Any]) -> tuple[list[dict[str, Any]], str]:
    """The lines of a run's table of effects, and their caveat. Both are empty if the model has none."""
    table, caveat = effect_keys(terms_of(run))
    return run.get(table, []), run.get(caveat, "")
