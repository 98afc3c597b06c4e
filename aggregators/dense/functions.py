"""A team's plain function, made into a `Rule`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PrivateAttr, StrictBool, StrictStr, create_model

from aggregators.dense.context import Context
from aggregators.dense.rules import Rule
from aggregators.errors import AggregationError, defined_at, located, own_line, printable
from aggregators.kernels.devices import Array
from aggregators.payloads.fields import Real, real
from aggregators.pipeline.definition import COORDINATORS_OPTIONS

#: `function(updates, weights)` or `function(updates, weights, context)`, giving one value a column.
RuleFunction = Callable[..., Any]


def _whole_if_possible(value: Any) -> int | float:
    number = real(value)
    return int(number) if number.is_integer() else number


#: An option's type follows from its default. `{"k": 2}` may be a count, and `{"q": 1}` may be set to 0.5.
_Number = Annotated[int | float, BeforeValidator(_whole_if_possible)]
_Text = Annotated[StrictStr, Field(max_length=1000)]
_TYPES: list[tuple[Any, Any]] = [
    (bool, StrictBool),
    (int, _Number),
    (float, Real),
    (str, _Text),
    (type(None), StrictBool | _Text | _Number | None),
]


class FunctionRule(Rule):
    """The function is given for each round, because each run's copy of an aggregator has its own copy of it."""

    _function: RuleFunction = PrivateAttr()

    def calling(self, function: RuleFunction) -> Self:
        bound = self.model_copy()
        bound._function = function
        return bound

    def combine(self, updates: Array, weights: Array, context: Context) -> Any:
        parameter = _context_parameter(self._function)
        try:
            if parameter is None:
                return self._function(updates, weights)
            if parameter.kind is parameter.KEYWORD_ONLY or parameter.default is not parameter.empty:
                return self._function(updates, weights, **{parameter.name: context})
            return self._function(updates, weights, context)
        except AggregationError as error:
            raise AggregationError(f"{error}{own_line(error)}") from error
        except (Exception, SystemExit) as error:
            raise AggregationError(f"the rule {self.name} raised {located(error)}") from error

    def described(self) -> str:
        return f"the rule {self.name}{defined_at(self._function)}"


def _context_parameter(function: RuleFunction) -> inspect.Parameter | None:
    """A third parameter without a default, or one named `context`. Any default but None makes it the team's own."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # a built-in
        return None
    third = [p for p in list(parameters.values())[2:3] if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    named = [p for p in parameters.values() if p.name == "context" and (p.default is p.empty or p.default is None)]
    return next(iter(third + named), None)


def rule_kind_for(function: RuleFunction, options: Mapping[str, Any], robust: bool) -> type[FunctionRule]:
    """A `Rule` subclass under the function's name, with one field for each of the team's `options` and its default."""
    fields: dict[str, Any] = {}
    for place, (name, default) in enumerate(options.items()):
        kind = next((kind for python_type, kind in _TYPES if isinstance(default, python_type)), None)
        if not isinstance(name, str) or name in COORDINATORS_OPTIONS or kind is None:
            raise AggregationError(
                f"rule_options: {printable(name, 60)} needs a name that no other option has, "
                "and a number, text, True, False or None as its default"
            )
        # The team's name is an alias, so that it cannot collide with an attribute of `Rule`.
        fields[f"option_{place}"] = kind, Field(default, alias=name, description="the rule's own")
    made = create_model("FunctionRule", __base__=FunctionRule, **fields)
    made.name, made.robust = getattr(function, "__name__", "custom"), robust
    return made
