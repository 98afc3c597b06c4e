"""Early stopping, beside any aggregator: the clinics' validation losses travel with their training payloads."""

from contextlib import suppress
from statistics import median_low
from typing import Any

import numpy as np

from aggregators.errors import PayloadError
from aggregators.payloads.codec import Decoder
from aggregators.payloads.fields import validated
from aggregators.payloads.limits import Limits
from aggregators.payloads.validation import EARLY_STOPPING, Judgement, Losses
from aggregators.pipeline.receipt import Trust


class EarlyStopping:
    """One run's best round so far. The coordinator decides, since clinics that abstain must stop with the others."""

    def __init__(self) -> None:
        self._sent: dict[str, Losses] = {}
        self._last: Judgement | None = None
        self._misses = 0

    def collect(self, payloads: Any) -> Any:
        """Takes the losses out of one exchange's payloads. A malformed one counts for nothing."""
        self._sent, rest = {}, []
        if not isinstance(payloads, list | tuple):  # the round refuses that, and says why
            return payloads
        for payload in payloads:
            if isinstance(payload, dict) and EARLY_STOPPING in payload:
                payload = dict(payload)
                with suppress(PayloadError):
                    losses = validated(Losses, payload.pop(EARLY_STOPPING), Decoder(Limits()))
                    self._sent[str(payload.get("client_id"))] = losses
            rest.append(payload)
        return rest

    def judged(self, reply: dict[str, Any], trust: Trust | None) -> dict[str, Any]:
        """The reply to that exchange, with the judgement in its receipt, and `done` if patience has run out."""
        trusted = trust.weights if trust and trust.weights is not None else dict.fromkeys(self._sent, 1.0)
        sent = [one for name, one in sorted(self._sent.items()) if one.rows and trusted.get(name)]
        if not sent or reply.get("status", "ok") != "ok":
            return reply
        rows, sums = np.array([one.rows for one in sent]), np.array([(one.loss, one.change) for one in sent])
        # Whoever may lie in training may lie here too, so a run that withstands liars takes the clinics' median.
        robust = trust is not None and trust.robust
        loss, change = (
            np.median(sums / rows[:, None], axis=0) if robust else np.sort(sums, axis=0).sum(axis=0) / rows.sum()
        )
        number, last = median_low(one.round for one in sent), self._last
        best = number if last is None or change < 0 else last.best_round
        # Boosting's model changes only when its trees are complete. The rounds between say nothing new.
        self._misses = 0 if best == number else self._misses + (last is not None and loss != last.loss)
        self._last = Judgement.model_construct(
            round=number, loss=float(loss), best_round=best, improving=not self._misses
        )
        done = {"done": True} if self._misses >= median_low(one.patience for one in sent) else {}
        return reply | done | {"receipt": reply["receipt"] | {EARLY_STOPPING: self._last.model_dump()}}
