"""Boosting on US-130's length of stay, against scikit-learn's pooled boosting: the figures in docs/outcomes.md."""

import sys

from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import mean_poisson_deviance

import us130_app
from clients import US130, Cohort, Task

OUTCOME, MOST_BEHIND = "time_in_hospital", 0.02
STAY = Task(
    [feature for feature in US130.features if feature.column != OUTCOME],
    OUTCOME,
    kind="count",
    centre=4.4,
    patient="patient_nbr",
)

if __name__ == "__main__":
    data = us130_app.load(sys.argv[1] if sys.argv[1:] else "synthetic", task=STAY)
    deals = us130_app.partition(data, 5), us130_app.partition(data, 3, "size-skew")
    one, other = (us130_app.simulate(clinics, "boosting", baselines=False).model for clinics in deals)
    train, test = Cohort.joined(list(deals[0].readable.values())), deals[0].test
    pooled = HistGradientBoostingRegressor(loss="poisson", categorical_features=STAY.categorical, random_state=0)
    pooled.fit(train.values, train.labels)
    ours, theirs = (
        mean_poisson_deviance(test.labels, predicted)
        for predicted in (one.predictions(test), pooled.predict(test.values))
    )
    print(f"mean deviance on {len(test):,} test rows: {ours:.4f} federated, and {theirs:.4f} by scikit-learn")
    if one.to_json() != other.to_json():
        sys.exit("The two partitions gave different models.")
    if ours > (1 + MOST_BEHIND) * theirs:
        sys.exit(f"That is over {MOST_BEHIND:.0%} behind.")
