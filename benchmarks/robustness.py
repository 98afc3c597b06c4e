"""Every robust rule against every attack, on unlike clinics: python benchmarks/robustness.py [PATH|uci]

Logistic regression at 11 clinics split by age, of which the 2 youngest attack. Prints the table of docs/robustness.md.
"""

import numpy as np
import real_data

from clients.run.plan import Plan
from clients.run.spec import RunSpec
from clients.targets.ranking import Ranking
from us130_app import partition
from us130_app.choices import ATTACKS
from us130_app.runtime.federate import federate
from us130_app.simulation.attacks import ONLY_FOR, faults

CLINICS, ATTACKERS, ROUNDS, SEED = 11, 2, 10, 0
#: Each rule is told the number of attackers, if it has an option for that.
RULES = {
    "median": {},
    "trimmed_mean": {"trim": ATTACKERS},
    "geometric_median": {},
    "krum": {"f": ATTACKERS},
    "multi_krum": {"f": ATTACKERS},
    "bulyan": {"f": ATTACKERS},
    "clipped_mean": {},
    "centered_clipping": {},
}


def figures(clinics, attack, aggregator, options):
    """The calibrated model's AUROC and Brier score on the clean test rows."""
    names, test = list(clinics.readable), clinics.test
    plan = Plan.of(RunSpec(aggregator=aggregator, options=options, rounds=ROUNDS, seed=SEED))
    model = federate(
        clinics.clinics, plan, faults(clinics.clinics, names[:ATTACKERS] if attack else [], attack, plan)
    ).model
    auroc, _, brier = Ranking(model.probabilities(test), test.labels).figures()
    return auroc, brier


def print_row(label, values, digits=3):
    """`values` are the mean's, and then each rule's without and with mixing."""
    mean, *others = (f"{value:.{digits}f}" for value in values)
    pairs = (f"{plain} / {mixed}" for plain, mixed in zip(others[::2], others[1::2], strict=True))
    print(f"| {' | '.join([label, mean, *pairs])} |", flush=True)


if __name__ == "__main__":
    clinics = partition(real_data.load(), CLINICS, "age", seed=SEED)
    runs = [("mean", {}), *((rule, RULES[rule] | {"mix": mix}) for rule in RULES for mix in (0, ATTACKERS))]
    print(f"| attack | {' | '.join(f'`{name}`' for name in ('mean', *RULES))} |\n{'|---' * (len(RULES) + 2)}|")
    rows = []
    for attack in (None, *(name for name in ATTACKS if name not in ONLY_FOR)):
        rows.append(np.array([figures(clinics, attack, *run) for run in runs]))
        print_row(f"`{attack}`" if attack else "none", rows[-1][:, 0])
    print_row("**lowest AUROC**", np.min(rows, axis=0)[:, 0])
    print_row("**Brier score, no attack**", rows[0][:, 1], 4)
    print_row("**highest Brier score**", np.max(rows, axis=0)[:, 1], 4)
