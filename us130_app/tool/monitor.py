"""The metrics that the platform's Evaluation tab reads, and the clinic's own log of the run."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from aggregators.kernels.devices import Array
from aggregators.sdk import secure_count
from clients.model.model import Model
from clients.run.plan import Plan
from clients.run.record import Record
from clients.stage import EndedRound
from clients.tasks.cohort import Cohort
from us130_app.evidence.analysis import can_judge
from us130_app.evidence.findings import History, Point, SetAside
from us130_app.runtime.sdk import MetricName
from us130_app.tool.withholding import DECIMALS

_VALIDATION = {
    MetricName.VAL_AUC: "auroc",
    MetricName.VAL_AUPRC: "auprc",
    MetricName.VAL_F1: "f1",
    MetricName.VAL_PRECISION: "precision",
    MetricName.VAL_RECALL: "recall",
    MetricName.VAL_ACCURACY: "accuracy",
    MetricName.VAL_BRIER: "brier",
}
_TRAINING = {
    MetricName.TRAIN_AUC: "auroc",
    MetricName.TRAIN_AUPRC: "auprc",
    MetricName.TRAIN_ACCURACY: "accuracy",
}


class Monitor:
    def __init__(
        self,
        send_metric: Callable[[str, float, int, str], None],
        client_id: str,
        train: Cohort,
        held_out: Cohort,
    ) -> None:
        self._send_metric, self.client_id, self.train, self.held_out = send_metric, client_id, train, held_out
        self._target = target = train.task.target
        # The platform has names only for a yes-or-no outcome's figures. It stores others, but does not chart them.
        own = {f"val_{figure.name}": figure.name for figure in target.terms.figures}
        self._validation: Mapping[Any, str] = _VALIDATION if target.has_classes else own
        self.course: list[Point] = []
        self.weights: list[float | None] = []
        self.rejections: Counter[str] = Counter()
        self.report: dict[str, Any] = {}

    def _send(self, values: dict[Any, float | None], number: int) -> None:
        for name, value in values.items():
            if value is not None:
                self._send_metric(name, value, number, "round")

    def _evaluate(self, probabilities: Array, rows: Cohort, threshold: float) -> dict[str, float | None]:
        """The figures of these rows that may be sent."""
        return self._target.figures(probabilities, rows.outcomes, threshold)

    def _event_rate(self) -> float | None:
        if not self._target.has_classes or not secure_count(len(self.held_out)):
            return None
        return round(float(self.held_out.labels.mean()), 2)  # an exact rate would give the counts away

    def _figures(self, rows: Cohort, train: Array, held_out: Array, threshold: float) -> dict[Any, float | None]:
        trained = self._evaluate(train, rows, threshold)
        validated = self._evaluate(held_out, self.held_out, threshold)
        return {name: trained.get(key) for name, key in _TRAINING.items()} | {
            name: validated.get(key) for name, key in self._validation.items()
        }

    def after_round(self, ended: EndedRound) -> None:
        """Until the federation calibrates, each round's model is calibrated on this clinic's training rows."""
        if not self.course:  # a clinic that is refused, or that refuses, has sent no figure
            self._start()
        predictor, options = ended.predictor(), ended.learner.calibration
        # With early stopping, the learner has only some of the training rows.
        rows, train = ended.learner.cohort, ended.learner.training_scores()
        slope, intercept, threshold = self._target.fitted_locally(train, rows.outcomes, options)
        train, held_out = (
            self._target.predicted(slope * scores + intercept, own.outcomes)
            for scores, own in ((train, rows), (predictor.scores(self.held_out), self.held_out))
        )
        figures = self._figures(rows, train, held_out, threshold)
        costs = {
            MetricName.ROUND_SECONDS: ended.seconds,
            MetricName.COMM_SECONDS: ended.waited,
            MetricName.N_PARAMS: predictor.size,
        }
        self._send(figures | costs, ended.round)
        self.report = ended.reply["report"]
        name, lead = next(iter(self._validation.items()))
        self.course.append({"round": ended.round, lead: figures[name]})
        self.weights.append(ended.reply.weight)
        self.rejections.update(filter(None, [ended.reply.rejection]))

    def _start(self) -> None:
        facts = {
            MetricName.N_SAMPLES_TRAIN: secure_count(len(self.train)),
            MetricName.N_SAMPLES_VAL: secure_count(len(self.held_out)),
            MetricName.N_FEATURES: len(self.train.task.column_names),
            MetricName.VAL_POSITIVE_RATE: self._event_rate(),
        }
        self._send(facts, 0)

    def finish(self, model: Model, local: Model | None) -> None:
        """The federation's calibrated model is the last point; the clinic's own stands at round 0, if rows allow."""
        final = self._figures(
            self.train, model.predictions(self.train), model.predictions(self.held_out), model.calibration.threshold
        )
        self._send(final, len(self.course) + 1)
        if local is not None and can_judge(self.held_out):
            own = self._evaluate(local.predictions(self.held_out), self.held_out, local.calibration.threshold)
            self._send({"local_" + name: own.get(key) for name, key in self._validation.items()}, 0)

    def history(self, plan: Plan, record: Record) -> History:
        weights = {self.client_id: self.weights} if any(weight is not None for weight in self.weights) else {}
        return {
            "seed": plan.seed,
            "options": plan.options,
            "course": self.course,
            "validation": record.validation_curve(),
            "weights": weights,
        }

    def set_aside(self) -> list[SetAside]:
        return [{"clinic": self.client_id, "reason": why, "rounds": count} for why, count in self.rejections.items()]


class SecureMonitor(Monitor):
    """Under `secure`, no metric may give the clinic's counts back.

    Even at two decimals, a recall of 0.37 beside an event rate of 0.03 of 600 rows can only be 7 of 19. So rates
    that are one count over another are sent only where each outcome has as many rows as the platform would publish.
    """

    def _send(self, values: dict[Any, float | None], number: int) -> None:
        super()._send({name: value and round(value, DECIMALS) for name, value in values.items()}, number)

    def _evaluate(self, probabilities: Array, rows: Cohort, threshold: float) -> dict[str, float | None]:
        if not can_judge(rows):
            return {}
        figures = super()._evaluate(probabilities, rows, threshold)
        rankings = (self._target.terms.lead, *self._target.terms.further)
        return figures if _has_many_of_each_outcome(rows) else {one.name: figures[one.name] for one in rankings}

    def _event_rate(self) -> float | None:
        return super()._event_rate() if _has_many_of_each_outcome(self.held_out) else None


def _has_many_of_each_outcome(rows: Cohort) -> bool:
    return secure_count(rows.task.target.telling_rows(rows.outcomes)) > 0
