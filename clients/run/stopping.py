"""Early stopping at a clinic: it scores each global model on patients that it does not train on."""

from dataclasses import replace

import numpy as np

from aggregators.kernels.devices import Array
from aggregators.payloads.validation import EARLY_STOPPING, Judgement
from clients.learners.base import Learner
from clients.messages import Message, Reply, Send, checked
from clients.stage import Checkpoint, Results
from clients.tasks.cohort import Cohort, held_out

VALIDATION_SHARE = 0.15
#: One row that is scored far wrong must not decide the round, nor overflow a secure sum.
_LARGEST_LOSS = 30.0


def validation_rows(rows: Cohort) -> Array:
    """A share of the patients, by their ids alone, so that pooled and federated models validate on the same rows."""
    # Test rows are chosen by a hash of the same ids, so these are changed first.
    chosen = held_out(rows.patients ^ 0x5DEECE66D, VALIDATION_SHARE)
    return chosen & ~chosen.all()


class Validation:
    """A mod for training payloads. Each takes along the loss of the model that the last reply gave."""

    def __init__(self, learner: Learner, rows: Cohort, patience: int) -> None:
        self._learner, self._rows, self._patience = learner, rows, patience
        self._rounds = 0
        self._latest: Checkpoint | None = None
        self._best: Checkpoint | None = None
        self._losses: dict[int, float] = {}
        self._judgements: list[Judgement] = []

    def __call__(self, message: Message, send: Send) -> Reply:
        if (latest := self._latest) is None:
            return send(message)
        scores = (latest.personal or latest.predictor).scores(self._rows)
        losses = np.nan_to_num(self._learner.row_losses(scores, self._rows), nan=_LARGEST_LOSS)
        loss = self._losses[latest.round] = float(np.minimum(losses, _LARGEST_LOSS).sum())
        sums = {"rows": len(self._rows), "loss": loss, "change": loss - self._losses[(self._best or latest).round]}
        return send(message | {EARLY_STOPPING: {"round": latest.round, "patience": self._patience, **sums}})

    def after_round(self, number: int, reply: Reply) -> None:
        """Call it once the learner has received the reply, which judges the model of the round before."""
        if raw := reply.get("receipt", {}).get(EARLY_STOPPING):
            self._judgements.append(judgement := checked(Judgement, raw))
            if self._latest and judgement.best_round == self._latest.round:
                self._best = self._latest
        self._rounds = number
        if (predictor := self._learner.lasting_predictor()) is not None:
            self._latest = Checkpoint(number, predictor, self._learner.personal_predictor())

    def results(self, done: Results) -> Results:
        """No exchange is left to judge the last round's model. So that is kept only if the loss was still falling."""
        curve = {judgement.round: judgement.loss for judgement in self._judgements}
        last = self._rounds
        if self._best is None:
            return replace(done, best_round=last).noting(
                f"early stopping had nothing to judge by, and kept round {last}"
            )
        share = f"about {VALIDATION_SHARE:.0%} of the training patients, who were set aside"
        if self._judgements[-1].improving:
            note = f"early stopping kept the last round, {last}: the loss had not yet risen on {share}"
            return replace(done, best_round=last, validation=curve).noting(note)
        note = f"early stopping kept round {self._best.round} of {last}: it had the lowest loss on {share}"
        return replace(done, earlier=self._best, best_round=self._best.round, validation=curve).noting(note)
