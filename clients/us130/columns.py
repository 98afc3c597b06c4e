"""The columns that we read, under UCI's names and the platform export's."""

ENCOUNTER, PATIENT, LABEL, DISCHARGE = "encounter_id", "patient_nbr", "readmitted", "discharge_disposition_id"

#: By UCI's name, the other names of a column. The first one that holds any value is read.
ALIASES: dict[str, tuple[str, ...]] = {
    ENCOUNTER: ("encounter_identifier",),
    PATIENT: ("patient_number", "patient_id"),
    LABEL: ("hospital_readmission",),
    "race": (),
    "gender": ("sex_assigned_at_birth", "gender_observable_entity", "sex"),
    "age": ("age_age_group_bracket", "age_age_years"),
    "admission_type_id": ("admission_type",),
    DISCHARGE: ("discharge_disposition",),
    "admission_source_id": ("admission_source",),
    "time_in_hospital": ("length_of_stay",),
    "payer_code": (),
    "medical_specialty": (),
    "num_lab_procedures": ("number_of_lab_procedures",),
    "num_procedures": ("number_of_procedures",),
    "num_medications": ("number_of_medications",),
    "number_outpatient": ("number_of_outpatient_visits",),
    "number_emergency": ("number_of_emergency_visits",),
    "number_inpatient": ("number_of_inpatient_visits",),
    "number_diagnoses": ("number_of_diagnoses",),
    "diag_1": ("primary_diagnosis",),
    "diag_2": ("secondary_diagnosis",),
    "diag_3": ("tertiary_diagnosis",),
    "max_glu_serum": ("maximum_glucose_serum",),
    "A1Cresult": ("hb_a1c",),
    "change": ("medication_change",),
    "diabetesMed": ("diabetes_medication_prescribed",),
}
#: The other 15 drug columns are nearly constant: under 1% of encounters have any one of them.
DRUGS = (
    "insulin",
    "metformin",
    "glipizide",
    "glyburide",
    "pioglitazone",
    "rosiglitazone",
    "glimepiride",
    "repaglinide",
)
ALIASES |= dict.fromkeys(DRUGS, ())
#: People drop these because they are half empty, so a table may lack them.
OPTIONAL = ("payer_code", "medical_specialty")
#: These are empty for most encounters, so a table may well have no value in them.
OFTEN_EMPTY = ("max_glu_serum", "A1Cresult")
_RARE_DRUGS = """nateglinide chlorpropamide acetohexamide tolbutamide acarbose miglitol troglitazone tolazamide examide
citoglipton glyburide-metformin glipizide-metformin glimepiride-pioglitazone metformin-rosiglitazone
metformin-pioglitazone"""
_ONLY_IN_THE_EXPORT = """diastolic_blood_pressure_observable_entity height body_height_observable_entity diabetes
diabetes_mellitus_type_2_disorder
systolic_blood_pressure_observable_entity_diastolic_blood_pressure_observable_entity"""
#: The columns of UCI's table and the export that are no features, with their other names.
UNUSED: dict[str, tuple[str, ...]] = {"weight": ("body_weight", "body_weight_observable_entity")}
UNUSED |= dict.fromkeys([*_RARE_DRUGS.split(), *_ONLY_IN_THE_EXPORT.split()], ())
