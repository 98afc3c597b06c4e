"""A paragraph on a run's methods, made from its settings, to paste into a write-up."""

from importlib.metadata import version

from clients.run.stopping import VALIDATION_SHARE
from us130_app.choices import ATTACKS, PARTITIONS
from us130_app.evidence.findings import Findings, target_of, terms_of
from us130_app.report import screening
from us130_app.report.answer import giveaway_warnings
from us130_app.report.rows import folds_of, judged_on
from us130_app.report.verdicts import counted, enumerated


def _data(run: Findings) -> list[str]:
    data, task = run["data"], run["task"]
    sentences = [f"From {counted(len(task['features']), 'feature')}, we predicted {task['question']}."]
    if data["synthetic"]:
        sentences.append("The patients were synthetic.")
    if data["rows_left_out"]:
        sentences.append(f"Rows were left out for {enumerated(data['rows_left_out'])}.")
    if "partition" not in data:
        return [*sentences, "This clinic held out a share of its patients, and trained on the others."]
    clinics, scheme = counted(data["clinics"], "clinic"), data["partition"]
    if scheme in PARTITIONS:
        where = f"were dealt to {clinics}, which were simulated ({scheme}: {PARTITIONS[scheme]})"
    else:
        where = f"came from {clinics}, one for each {'site' if data['site_column'] else 'file'}"
    others = " of other patients" if data["patients_apart"] else ", which may share patients with them,"
    kept = f"; {counted(data['test_rows'], task['row'])}{others} were kept for testing" if data["test_rows"] else ""
    sentences.append(
        f"The {counted(data['train_rows'], 'training ' + task['row'])} from {data['source']} {where}{kept}."
    )
    if folds := folds_of(run):
        unit = "by patient" if data["patients_apart"] else "by row, for want of patient ids"
        sentences.append(
            f"The training {task['row']}s were dealt into {folds} folds {unit}, balanced by clinic and outcome. Each "
            "fold was scored by models trained on the others, and the final model was trained on all folds."
        )
    return sentences


def _training(run: Findings) -> list[str]:
    options = [f"{name}={value}" for name, value in run["options"].items() if value is not None]
    where = "FL-Net's SDK, on one machine" if "partition" in run["data"] else "FL-Net"
    sentences = [
        f"The model {run['model']} was trained for {counted(run['cost']['rounds'], 'round')} with the aggregator "
        f"{run['aggregator']} and seed {run['seed']}, "
        f"using flnet-aggregators {version('flnet-aggregators')} and {where}."
    ]
    if options:
        sentences.append(f"Its options were {enumerated(options)}.")
    if run["best_round"]:
        sentences.append(
            f"Each clinic set aside about {VALIDATION_SHARE:.0%} of its training patients for early stopping, "
            f"which kept the model of round {run['best_round']}."
        )
    sentences += screening.method(run)
    privacy = run["privacy"]
    if privacy.get("secure"):
        sentences.append("Payloads were masked, so that the coordinator saw only sums.")
    if privacy.get("epsilon") is not None:
        sentences.append(
            f"Training was differentially private, with epsilon {privacy['epsilon']:g} and delta {privacy['delta']:g} "
            f"(unit: {privacy['unit']}); the baselines, the adapted models and the test figures were not."
        )
    if shared := privacy.get("shared_patients"):
        sentences.append(f"For patients with rows at several clinics, epsilon was up to {shared['epsilon']:g}.")
    if attack := run["attack"]:
        sentences.append(
            f"On purpose, a fault was given to {enumerated(attack['clinics'])}: each {ATTACKS[attack['kind']]}."
        )
    return sentences


def _evaluation(run: Findings) -> list[str]:
    rivals = []
    if run["local"]:
        trained, clinics = len(run["local"]), len(run["by_clinic"])
        where = f"{trained} of the clinics" if trained < clinics else "each clinic" if clinics > 1 else "the clinic"
        rivals.append(f"at {where} alone")
    if run["pooled"]:
        rivals.append("on all rows pooled")
    if "left_out" in run["mean_gain"]:
        rivals.append("across the clinics with each left out in turn")
    rival = "the same model, without noise," if run["privacy"].get("epsilon") else "the same learner"
    sentences = [f"For comparison, {rival} was trained {enumerated(rivals)}."] if rivals else []
    sentences.append(
        "Each clinic adapted the global model by shifting its intercept, "
        "fitted on the clinic's training rows and shrunk towards zero."
    )
    if not run["too_few_rows"]:
        words, terms = judged_on(run), terms_of(run)
        sentences.append(f"We report {terms.lead.title} and {terms.error.in_a_sentence} on {words.all_rows}.")
        if judged := sum(bool(own["federated"]["intervals"][terms.lead.name]) for own in run["by_clinic"].values()):
            sentences.append(
                f"Where a clinic had {words.patients} enough, we report them on its own too, with "
                f"{terms.balance.title}; that was so for {judged} of {counted(len(run['by_clinic']), 'clinic')}."
            )
        sentences.append(
            f"Their 95% intervals are from a paired bootstrap over {words.patients}; they leave out the variation of "
            f"training{', which makes them somewhat narrow' if folds_of(run) else ''}, and are not corrected for "
            "multiple comparisons."
        )
    if run["fairness"]:
        recall, balance = target_of(run).has_classes, terms_of(run).balance.title
        figures = f"recall and {balance} events were" if recall else f"{balance} was"
        sentences.append(
            f"Each group's {figures} compared with everyone else's, with errors "
            "clustered by patient and Bonferroni's correction."
        )
    if "on_test_rows" in run:
        sentences.append("The final model was also scored on the test rows, which had no part in the folds.")
    return sentences


def methods(run: Findings) -> str:
    sentences = [*_data(run), *_training(run), *_evaluation(run)]
    if run["leak"]:
        sentences.append(run["leak"])
    return " ".join([*sentences, *giveaway_warnings(run)])
