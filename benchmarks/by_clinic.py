"""Who gains by joining, on each clinic's own patients and on everyone's: the table in docs/report.md."""

from real_data import load

import us130_app
from us130_app.report.verdicts import BETTER, WORSE, judge, tally

CASES = [("label-skew", 5), ("age", 5), ("specialty", 10)]


def line(result):
    metrics, ratios = result.metrics, result.by_clinic()["observed_expected"].unstack()
    on_all_rows = [clinic["gain"] for clinic in result.findings["clinics"]]
    cells = [
        f"{result.findings['differences']['local_mean']['auroc']['value']:.3f}; "
        f"{sum(judge(gain) == BETTER for gain in on_all_rows)}"
    ]
    for version in ("federated", "left_out"):
        gain = metrics["mean_gain"][version]
        cells.append(f"{gain['value']:.3f} ± {gain['high'] - gain['value']:.3f}; {tally([metrics], version)[BETTER]}")
    for version in ("federated", "adapted"):
        worse = tally([metrics], version, "brier")[WORSE]
        cells.append(f"{ratios[version].min():.2f} to {ratios[version].max():.2f}; {worse}")
    return " | ".join(cells)


if __name__ == "__main__":
    data = load()
    for scheme, count in CASES:
        result = us130_app.simulate(us130_app.partition(data, count, scheme), "logistic-exact", leave_one_out=True)
        print(f"| `{scheme}`, {count} | {line(result)} |", flush=True)
