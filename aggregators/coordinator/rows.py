"""The number of all clinics' rows, for a secure run, whose handshake holds no counts."""

from typing import Any

from aggregators.payloads.envelope import Payload, Samples
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.round import Outcome, Round
from aggregators.pipeline.settings import Settings
from aggregators.pipeline.summing import Summands, Summing
from aggregators.sdk import secure_count

#: Every secure run has this aggregator. Its exchanges are routed, so the SDK need not know the name.
ROW_COUNT = "row count"


class Rows(Payload):
    n_samples: Samples


class RowCountAggregator(Aggregator[Rows]):
    """The clinics' rows in all, rounded as the platform asks of a published count."""

    name = ROW_COUNT
    schema = Rows
    trains = False

    def summing(self, settings: Settings) -> Summing:
        return Summing("rows")

    def summands(self, payload: Rows, settings: Settings, first: bool) -> Summands:
        """Every secure sum carries `n_samples`, and nothing else is needed."""
        return Summands({})

    def from_total(self, total: Summands) -> dict[str, Any]:
        return {}

    def combine(self, this: Round[Rows]) -> Outcome:
        return Outcome({"approximate_rows": secure_count(this.sizes.sum())}, "none: this exchange is set-up")
