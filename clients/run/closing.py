"""The last two stages for an outcome that is not yes or no: the model's intercept, and its figures."""

from dataclasses import dataclass, replace

import numpy as np

from aggregators.payloads.envelope import Bounded, Schema
from aggregators.pipeline.round import Outcome
from aggregators.sdk import secure_count
from aggregators.sums.base import SumAggregator, SumPayload, Sums, Total
from aggregators.sums.intercept import FAR_OFF, LARGEST_RATIO, InterceptAggregator
from clients.errors import InputError
from clients.messages import Reply, Send, checked
from clients.model.model import Calibration
from clients.run.stages import Finish
from clients.stage import CALIBRATION, EVALUATION, Channel, Evaluation, Results, Site
from clients.targets.base import Outcomes, Target

#: A figure's further digits would only help to work out the sums behind it.
_DIGITS = 4


class _Intercept(Schema):
    ratio: Bounded


class Intercept(Finish):
    """Gives a model its intercept, if training has left that to the clinics: under site effects, and in Cox's model.

    Other models have one already, and a plain sum must not undo what a robust rule has defended. They send zeros.
    """

    aggregator = InterceptAggregator.name

    def calibration(self, site: Site, channel: Channel, done: Results) -> Calibration:
        rows, target = site.train, site.train.task.target
        fits = done.learner.calibration.get("shift") or not target.by_row

        def turn(send: Send) -> Reply:
            sums = target.level_sums(self.scores(site, done), rows.outcomes) if fits else np.zeros((2, 1))
            if not sums[1].sum() < LARGEST_RATIO * max(sums[0].sum(), 1):
                raise InputError(FAR_OFF)
            return send({"n_samples": len(rows), "sums": {"observed": sums[0], "expected": sums[1]}})

        ratio = checked(_Intercept, channel.exchange(CALIBRATION, self.aggregator, turn)).ratio
        intercept = target.intercept_for(ratio) if fits else 0.0
        return checked(Calibration, {"slope": 1.0, "intercept": intercept, "threshold": 1.0})


class FiguresAggregator(SumAggregator[SumPayload, None]):
    """A target's figures on all clinics' held-out rows. The clinics get those, rounded, and none of the sums."""

    name = "figures"
    trains = False

    def __init__(self, target: Target) -> None:
        super().__init__()
        self._target = target

    def check(self, sums: Sums, state: None) -> None:
        nobody = Outcomes(np.zeros(0), np.zeros(0))
        if sums["terms"].shape != (size := len(self._target.figure_terms(np.zeros(0), nobody)),):
            raise ValueError(f"terms: must be {size} numbers")
        if not 0 <= sums["telling_rows"] <= sums.n_samples:
            raise ValueError("telling_rows: must lie between 0 and n_samples")

    def finalize(self, total: Total, state: None) -> Outcome[None]:
        if not self._target.are_enough(total.n_samples, int(total["telling_rows"])):
            return Outcome({"overall": {"suppressed": True}, "groups": {}})
        figures = {
            name: float(f"{value:.{_DIGITS}g}")
            for name, value in self._target.figures_of_sums(total["terms"]).items()
            if value is not None
        }
        overall = {"suppressed": False, "n_samples": secure_count(total.n_samples), "others": figures}
        return Outcome({"overall": overall, "groups": {}})


@dataclass(frozen=True)
class EvaluateBySums:
    """The finished model's figures on all clinics' held-out rows together. There are none by group."""

    aggregator, exchanges = FiguresAggregator.name, 1

    def run(self, site: Site, channel: Channel, done: Results) -> Results:
        rows, target = site.held_out, site.held_out.task.target

        def turn(send: Send) -> Reply:
            assert done.model is not None
            terms = target.figure_terms(done.model.predictions(rows), rows.outcomes).sum(axis=1)
            sums = {"terms": terms, "telling_rows": np.array(target.telling_rows(rows.outcomes))}
            return send({"n_samples": len(rows), "sums": sums})

        return replace(done, evaluation=checked(Evaluation, channel.exchange(EVALUATION, self.aggregator, turn)))
