"""A made-up cohort in US-130's columns, with real signal and recurring patients."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from aggregators.kernels.devices import Array
from clients.tasks.made_up import SYNTHETIC

_ALL_DRUGS = """metformin repaglinide nateglinide chlorpropamide glimepiride acetohexamide glipizide glyburide
tolbutamide pioglitazone rosiglitazone acarbose miglitol troglitazone tolazamide examide citoglipton insulin
glyburide-metformin glipizide-metformin glimepiride-pioglitazone metformin-rosiglitazone metformin-pioglitazone"""
_USE = {"metformin": 20, "repaglinide": 2, "glimepiride": 5, "glipizide": 12, "glyburide": 10, "pioglitazone": 7,
        "rosiglitazone": 6, "insulin": 53}  # fmt: skip
_DIAGNOSES = {"428": 8, "414": 6, "786": 4, "410": 3, "486": 3, "427": 4, "491": 2, "715": 2, "434": 2, "682": 2,
              "250": 6, "250.13": 1, "250.6": 2, "250.83": 1, "276": 5, "401": 4, "403": 2, "38": 1, "599": 2,
              "V57": 1, "197": 2, "296": 1, "562": 3, "996": 2, "285": 1}  # fmt: skip


def synthetic_table(rows: int = 20_000, seed: int = 0) -> pd.DataFrame:
    random = np.random.default_rng(seed)

    def draw(frequencies: dict[Any, Any]) -> Array:
        chances = np.array(list(frequencies.values()), dtype=float)
        return random.choice(list(frequencies), rows, p=chances / chances.sum())

    # Frail patients come back more often, stay longer and take more drugs.
    frailty = random.normal(size=rows)
    patient = random.choice(rows, rows, p=np.exp(0.4 * frailty) / np.exp(0.4 * frailty).sum())
    frailty = frailty[patient]
    decade = draw(dict(enumerate([0.3, 0.8, 2, 4, 10, 17, 22, 25, 16, 3])))[patient]
    stay = np.clip(1 + random.poisson(3 * np.exp(0.2 * frailty + random.normal(0, 0.4, rows))), 1, 14)
    inpatient, emergency, outpatient = (random.poisson(rate * np.exp(0.8 * frailty)) for rate in (0.35, 0.1, 0.2))
    discharge = draw({1: 59, 3: 14, 6: 13, 18: 4, 2: 2, 22: 2, 11: 1.5, 5: 1, 25: 1, 4: 1, 7: 1, 13: 0.5})
    drugs = {
        drug: draw(
            {
                "No": 100 - (use := _USE.get(drug, 0)),
                "Steady": 0.7 * use,
                "Up": 0.15 * use,
                "Down": 0.15 * use,
            }
        )
        for drug in _ALL_DRUGS.split()
    }
    specialties = {"?": 49, "InternalMedicine": 15, "Emergency/Trauma": 8, "Family/GeneralPractice": 8, "Cardiology": 6,
                   "Surgery-General": 4, "Nephrology": 3, "Orthopedics": 3, "Psychiatry": 2,
                   "Neurology": 2}  # fmt: skip
    table = pd.DataFrame(
        {
            "encounter_id": [f"{SYNTHETIC}{number}" for number in range(1, rows + 1)],
            "patient_nbr": 1000 + patient,
            "race": draw({"Caucasian": 72, "AfricanAmerican": 19, "Hispanic": 4, "Asian": 1, "Other": 2, "?": 2})[
                patient
            ],
            "gender": draw({"Female": 54, "Male": 46})[patient],
            "age": [f"[{10 * start}-{10 * start + 10})" for start in decade],
            "weight": "?",
            "admission_type_id": draw({1: 53, 2: 18, 3: 19, 5: 5, 6: 5}),
            "discharge_disposition_id": discharge,
            "admission_source_id": draw({7: 57, 1: 29, 17: 7, 4: 3, 6: 2, 2: 1, 5: 1}),
            "time_in_hospital": stay,
            "payer_code": draw({"?": 40, "MC": 33, "HM": 7, "SP": 6, "BC": 5, "MD": 4, "CP": 3, "UN": 2}),
            "medical_specialty": draw(specialties),
            "num_lab_procedures": np.clip(random.normal(35 + 2 * stay, 18), 1, 130).astype(int),
            "num_procedures": np.minimum(random.poisson(1.3, rows), 6),
            "num_medications": 1 + random.poisson((9 + 1.3 * stay) * np.exp(0.1 * frailty)),
            "number_outpatient": outpatient,
            "number_emergency": emergency,
            "number_inpatient": inpatient,
            **{f"diag_{rank}": draw(_DIAGNOSES | {"?": rank - 1}) for rank in (1, 2, 3)},
            "number_diagnoses": np.clip(random.normal(6.5 + 0.2 * decade + 0.5 * frailty, 2), 1, 9).astype(int),
            "max_glu_serum": draw({"None": 94, "Norm": 3, ">200": 2, ">300": 1}),
            "A1Cresult": draw({"None": 83, ">8": 8, "Norm": 5, ">7": 4}),
            **drugs,
            "change": np.where(np.isin(list(drugs.values()), ("Up", "Down")).any(axis=0), "Ch", "No"),
            "diabetesMed": np.where((np.array(list(drugs.values())) != "No").any(axis=0), "Yes", "No"),
        }
    )
    risk = expit(
        -3.2
        + 0.25 * frailty
        + 0.6 * np.log1p(inpatient) * np.where(decade < 5, 1.6, 1)
        + 0.25 * np.log1p(emergency)
        + 0.04 * stay
        + 0.05 * decade
        + 0.45 * np.isin(discharge, (2, 3, 7))
        + 1.1 * np.isin(discharge, (5, 22))
        + 0.4 * table["diag_1"].isin(("428", "434", "250.6", "197")).to_numpy()
        + 0.2 * np.isin(drugs["insulin"], ("Up", "Down"))
    ) * (discharge != 11)
    table["readmitted"] = np.where(random.random(rows) < risk, "<30", draw({"NO": 60, ">30": 40}))
    return table
