import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from clients import Category, Number, Task


@pytest.fixture(scope="session")
def ward():
    """640 made-up patients of three hospitals of unequal size, in a table that has nothing to do with US-130."""
    random, rows = np.random.default_rng(1), 640
    table = pd.DataFrame(
        {
            "MRN": 7_000_000 + random.permutation(90_000)[:rows],
            "hospital": random.choice(["North", "St. Mary's", "Zürich"], rows, p=[0.55, 0.3, 0.15]),
            "age": random.normal(62, 12, rows).round().astype(int),
            "sex": random.choice(["F", "M"], rows),
            "lactate": random.lognormal(0.6, 0.4, rows).round(2),
            "platelets": random.normal(250, 60, rows).round().astype(int),
            "ward": random.choice(["medical", "surgical", "ICU"], rows, p=[0.5, 0.3, 0.2]),
        }
    )
    risk = -1.2 + 0.06 * (table["age"] - 62) + 1.3 * (table["lactate"] - 2) + 1.5 * (table["ward"] == "ICU")
    table.loc[:59, "platelets"] = -9
    return table.assign(sepsis=np.where(random.random(rows) < expit(risk), "yes", "no"))


@pytest.fixture(scope="session")
def sepsis():
    features = [
        Number("age", centre=60, unit=10, group_cuts=[65]),
        Category("sex", ["F", "M"]),
        Number("lactate", centre=2, unit=1),
        Number("platelets", centre=250, unit=50, missing=[-9]),
        Category("ward", ["medical", "surgical", "ICU"]),
    ]
    return Task(features, "sepsis", patient="MRN", site="hospital", groups=["sex", "age"])
