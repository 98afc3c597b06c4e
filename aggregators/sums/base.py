"""Aggregators that need only the sum of the clients' statistics: check each, add up, finalize."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, NoReturn, cast

import numpy as np

from aggregators.errors import AggregationError, PayloadError, defined_at, located, printable
from aggregators.kernels.devices import Array
from aggregators.kernels.mean import shares
from aggregators.payloads.codec import Decoder, Form, Tensor, commonest_form
from aggregators.payloads.envelope import Layout, Payload, Screened, named
from aggregators.payloads.fields import validated
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.promises import broken_by
from aggregators.pipeline.round import Outcome, Round, S, check_outcome
from aggregators.pipeline.settings import Settings
from aggregators.pipeline.summing import NotSummableError, Summands, Summing, refuse_own_methods
from aggregators.pipeline.voting import P

SUMMED = "the clients' statistics are summed, so each counts by its rows"


class SumPayload(Payload):
    sums: Annotated[dict[str, Screened], named("arrays")]

    def layout(self) -> Layout:
        return {f"sums[{name!r}]": f"of shape {tensor.values.shape}" for name, tensor in self.sums.items()}


class _Summed(Payload):
    """A secure total in the place of a payload. No `Summands` can cross the wire, so no client can send one."""

    total: Any


class _StateUsedError(Exception):
    pass


class _UnknownState:
    """Stands for the coordinator's state at a clinic. Any use of it raises, so no code can mistake it for the state."""

    def __getattribute__(self, *_: Any) -> NoReturn:
        raise _StateUsedError

    __getitem__ = __iter__ = __bool__ = __len__ = __float__ = __index__ = __neg__ = __getattribute__
    __eq__ = __lt__ = __gt__ = __le__ = __ge__ = __pow__ = __matmul__ = __rmatmul__ = __getattribute__
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __getattribute__


class Sums(dict[Any, Array]):
    """Arrays by name: one client's, or the total of a round."""

    def __init__(self, arrays: Mapping[Any, Array], n_samples: int, settings: Settings) -> None:
        super().__init__(arrays)
        #: The rows behind them.
        self.n_samples = n_samples
        #: The options in force.
        self.settings = settings


class Total(Sums):
    """The sums of a whole round. They are fresh arrays, which `finalize` may keep or change."""

    def __init__(self, arrays: Mapping[Any, Array], this: Round[Any, Any]) -> None:
        super().__init__(arrays, sum(payload.n_samples or 0 for payload in this.payloads), this.settings)
        self.round = this.number
        #: Whose sums are in it: each client's id and size.
        self.clients = list(zip(this.ids, this.sizes.tolist(), strict=True))


class SumAggregator(Aggregator[P, S]):
    """Adds up named arrays: the payloads' `sums`. Whole numbers are added exactly.

    A subclass writes `check` and `finalize`. It never sees one client's arrays beside another's, so its result
    cannot depend on how the rows are split among the clients.

    Args:
        **options: Options to pin, as for every `Aggregator`.

    >>> class Rate(SumAggregator):
    ...     def check(self, sums, state):
    ...         if not 0 <= sums["events"] <= sums["rows"]:
    ...             raise ValueError("events must lie between 0 and rows")
    ...     def finalize(self, total, state):
    ...         return {"rate": total["events"] / total["rows"]}
    >>> counts = [(1, 10), (9, 30), (500, 1)]
    >>> Rate().aggregate([{"sums": {"events": events, "rows": rows}} for events, rows in counts])["rate"]
    0.25
    """

    name = "sum"
    reads_in_threads = True
    #: On the wire, names the way in which its payloads become sums. It must not follow a class's name, or clinics
    #: and a coordinator that call one aggregator by two names could not work together.
    summed_as = "sums"
    schema: type[P] = SumPayload  # type: ignore[assignment]

    def sums(self, payload: P, state: S | None) -> Mapping[Any, Array]:
        """The arrays that a payload adds to the total. A subclass with a schema of its own says which they are."""
        if not isinstance(payload, SumPayload):
            raise AggregationError(
                f"{self.report_name()} has a schema of its own, so it needs a method sums(payload, state)"
            )
        return {name: t.values.astype(float if t.kind == "float" else np.int64) for name, t in payload.sums.items()}

    def check(self, sums: Sums, state: S | None) -> None:
        """Raise `ValueError` with the cause if no rows could give these sums. That sets their sender aside."""

    def finalize(self, total: Total, state: S | None) -> Outcome[S] | dict[str, Any]:
        """The reply's fields. To keep state for the next round, return `Outcome(fields, state=...)`."""
        return {"sums": dict(total)}

    def summing(self, settings: Settings) -> Summing:
        refuse_own_methods(self, ("aggregate", "combine", "add_up", "reconcile", "admit", "layout", "read"))
        method = f"own {self.summed_as}" if broken_by(type(self), "summed_as", ["sums"]) else self.summed_as
        return Summing(method, formerly=type(self).sums.__qualname__)

    def summands(self, payload: P, settings: Settings, first: bool) -> Summands:
        state = None if first else cast(S, _UnknownState())
        with suppress(_StateUsedError):  # a check that needs the state is made on the total alone
            self.admit(payload, settings, state)
        try:
            return Summands({name: np.asarray(values) for name, values in self.sums(payload, state).items()})
        except _StateUsedError:
            cause = "its method sums uses the state, which the clinics do not have"
            raise NotSummableError(self.report_name(), cause, "use the state only in check and finalize") from None

    def from_total(self, total: Summands) -> dict[str, Any]:
        return {"total": total}

    def read(self, raw: Mapping[Any, Any], decoder: Decoder) -> tuple[P, Collection[str]]:
        if isinstance(raw.get("total"), Summands):
            return cast(P, validated(_Summed, raw, decoder)), _Summed.model_fields
        return super().read(raw, decoder)

    def _sums_of(self, payload: P, state: S | None) -> Mapping[Any, Array]:
        return cast(Summands, payload.total).arrays if isinstance(payload, _Summed) else self.sums(payload, state)

    def admit(self, payload: P, settings: Settings, state: S | None) -> None:
        check: Callable[[Sums, S | None], object] = self.check
        try:
            returned = check(Sums(self._sums_of(payload, state), payload.n_samples or 0, settings), state)
        except AggregationError:
            raise
        except ValueError as error:
            raise PayloadError(printable(error, 400)) from None
        except AssertionError as error:
            raise PayloadError(f"failed a check: {located(error)}", "sums") from None
        except (LookupError, TypeError) as error:  # the payload lacks a name or has another shape than `check` expects
            raise PayloadError(f"cannot be checked: {located(error)}", "sums") from None
        if returned is not None:  # a False would let impossible sums into the total, in silence
            raise AggregationError(
                f"{self.report_name()}.check{defined_at(check)} must return nothing; "
                "raise ValueError to set a clinic aside"
            )

    def add_up(self, this: Round[P, S], factors: Array | None = None) -> Total:
        """The total of a round, with each client's sums times its factor. A name that a client lacks counts as 0."""
        total: dict[Any, Array] = {}
        for place, payload in enumerate(this.payloads):
            for name, values in self._sums_of(payload, this.state).items():
                total[name] = total.get(name, 0) + (values if factors is None else factors[place] * values)
        return Total(total, this)

    def combine(self, this: Round[P, S]) -> Outcome[S]:
        finalized = self.finalize(self.add_up(this), this.state)
        if not isinstance(finalized, Outcome | dict):
            raise AggregationError(
                f"{self.report_name()}.finalize{defined_at(self.finalize)} must return a dict, "
                "such as {'rate': rate}, or Outcome(fields, state=...)"
            )
        outcome = finalized if isinstance(finalized, Outcome) else Outcome(finalized)
        check_outcome(outcome, len(this.entries), f"{self.report_name()}.finalize")
        if sent := [t for p in this.payloads if isinstance(p, SumPayload) for t in p.sums.values() if t.values.ndim]:
            outcome = replace(outcome, fields=_in_form(outcome.fields, commonest_form(sent)))
        elif isinstance(this.payloads[0], _Summed) and issubclass(self.schema, SumPayload):
            outcome = replace(outcome, fields=_in_form(outcome.fields, "packed"))
        if outcome.explanation != Outcome.explanation:
            return outcome
        if any(payload.n_samples is None for payload in this.payloads):
            return replace(outcome, explanation="none: the clients' statistics are summed")
        by_size = shares(this.sizes)
        return replace(outcome, explanation=SUMMED, weights=by_size, signals={"size_share": by_size} | outcome.signals)


def _in_form(value: Any, form: Form) -> Any:
    """With its arrays in the form that most of the payloads' arrays came in."""
    if isinstance(value, dict):
        return {name: _in_form(item, form) for name, item in value.items()}
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biuf":
        return Tensor(value.copy(), value.dtype.name, form)
    return value
