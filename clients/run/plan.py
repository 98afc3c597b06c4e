"""What a run will do, checked before anyone trains."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import aggregators
from aggregators.errors import AggregationError, printable
from aggregators.payloads.fields import Options
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.settings import build_settings
from aggregators.sdk import AppAggregator
from clients.errors import InputError
from clients.learners.base import Learner
from clients.learners.catalogue import learner_for
from clients.learners.descent import DescentLearner
from clients.us130.vocabulary import ENCODER_VERSION

#: Options that start with this are the learner's; all others are the aggregator's.
CLIENT = "client."


def parse_options(pairs: list[str]) -> dict[str, Any]:
    """KEY=VALUE, where a value is a number, true or false if it reads as one."""
    options = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not key or not equals:
            raise InputError(f"the option '{printable(pair, 60)}' has no value; write it as KEY=VALUE, such as trim=2")
        value: Any = {"true": True, "false": False}.get(text.lower(), text)
        for number in (float, int):
            try:
                value = number(text)
            except ValueError:
                break
        options[key] = value
    return options


def fitting_aggregators(learner: type[Learner]) -> list[str]:
    return [name for name in aggregators.names() if learner.misfit(aggregators.create(name)) is None]


@dataclass(frozen=True)
class Plan:
    learner: type[Learner]
    template: Any
    aggregator_name: str
    aggregator: AppAggregator
    #: The options that are sent with every payload. What the aggregator has pinned overrules them.
    wishes: dict[str, Any]
    #: The aggregator's options that were pinned or wished for, with the values that are in force.
    options: dict[str, Any]
    settings: Options
    rounds: int
    seed: int
    #: Whether the run ends with an exchange that evaluates the model on held-out rows.
    evaluates: bool

    @classmethod
    def build(
        cls,
        model: Any,
        aggregator: str | None = None,
        options: Mapping[str, Any] | None = None,
        *,
        rounds: int | None = None,
        exchanges: int | None = None,
        seed: int = 0,
        evaluates: bool = False,
        extra: Mapping[str, AppAggregator] | None = None,
    ) -> "Plan":
        """`rounds` counts training rounds. `exchanges` counts everything, as the platform's `federated_rounds` does."""
        learner = learner_for(model)
        name = aggregator or learner.default_aggregator
        if not isinstance(seed, Integral) or not 0 <= seed < 2**32:
            raise InputError("seed: must be a whole number from 0 to 4294967295")
        try:
            instance = extra[name] if extra and name in extra else aggregators.create(name)
            if cause := learner.misfit(instance):
                fitting = ", ".join(fitting_aggregators(learner))
                raise InputError(
                    f"the model {learner.name} cannot be trained with {name}: {cause}; use one of {fitting}"
                )
            if exchanges is not None:
                overhead = 2 + learner.setup_exchanges(instance) + evaluates
                rounds = exchanges - overhead
                if rounds < learner.min_rounds:
                    raise InputError(
                        f"{learner.name} with {name} needs at least {overhead + learner.min_rounds} exchanges, "
                        f"but federated_rounds is {exchanges}; raise it"
                    )
            if rounds is not None and (not isinstance(rounds, Integral) or rounds < 1):
                raise InputError("rounds: must be a whole number of at least 1")
            given, pinned = dict(options or {}), instance.pinned if isinstance(instance, Aggregator) else {}
            rounds = _rounds_that_fit(rounds, instance, given | pinned, "exchanges" in pinned)
            rounds, seed = int(min(rounds or learner.rounds_for(instance), learner.max_rounds)), int(seed)
            own = {key.removeprefix(CLIENT): given.pop(key) for key in list(given) if key.startswith(CLIENT)}
            settings = _learner_settings(learner, own)
            usual = learner.options_for(instance, rounds, seed)
            sent = in_force = {key: value for key, value in usual.items() if key not in pinned} | given
            if isinstance(instance, Aggregator):
                if meant := given.keys() & learner.settings_kind.model_fields - instance.settings_for({}).values.keys():
                    raise InputError(
                        f"option {min(meant)}: {name} has none; for the clinics' own, write {CLIENT}{min(meant)}"
                    )
                instance.check_options(sent)
                in_force = {k: v for k, v in instance.settings_for(sent).values.items() if k in sent or k in pinned}
                _check_fits_us130(in_force, rounds)
        except AggregationError as error:
            raise InputError(str(error).replace("options.", "option ", 1)) from None
        template = None if isinstance(model, str) else model
        learner.vet(template)
        return cls(learner, template, name, instance, sent, in_force, settings, rounds, seed, evaluates)

    @property
    def training_exchanges(self) -> int:
        return self.learner.setup_exchanges(self.aggregator) + self.rounds

    @property
    def schedule(self) -> list[tuple[str, int]]:
        """After the handshake: each aggregator in turn, with its number of exchanges."""
        return [(self.aggregator_name, self.training_exchanges), ("calibration", 1)] + [("metrics", 1)] * self.evaluates

    @property
    def exchanges(self) -> int:
        return 1 + sum(count for _, count in self.schedule)

    @property
    def all_options(self) -> dict[str, Any]:
        return self.options | {CLIENT + name: value for name, value in self.settings}

    @property
    def option_names(self) -> set[str]:
        own = self.aggregator.settings_for(self.options).values if isinstance(self.aggregator, Aggregator) else {}
        return {*own, *self.all_options}

    def terms(self) -> dict[str, str]:
        """What the clinics must agree on in the handshake."""
        return {
            "model": self.learner.name,
            "aggregator": self.aggregator_name,
            "encoder_version": str(ENCODER_VERSION),
            "seed": str(self.seed),
            "options": json.dumps(self.all_options, sort_keys=True, default=lambda number: number.item()),
            "schedule": json.dumps(self.schedule),
        }

    def alone(self) -> "Plan":
        """The same training for one clinic by itself: without anything that is about the others."""
        social = ("min_clients", "on_invalid", "max_weight", "min_bin_rows", CLIENT + "prox_mu")
        dense = issubclass(self.learner, DescentLearner)
        options = {k: v for k, v in self.all_options.items() if k not in social and (k.startswith(CLIENT) or not dense)}
        usual = self.rounds == self.learner.rounds_for(self.aggregator) and dense
        model = self.learner.name if self.template is None else self.template
        return Plan.build(model, None, options, rounds=None if usual else self.rounds, seed=self.seed)

    def require_clinics(self, clinics: int, enrolled: int) -> None:
        if not isinstance(self.aggregator, Aggregator):
            return
        if shortfall := self.aggregator.shortfall(self.aggregator.settings_for(self.options), enrolled, clinics):
            needed, fix = shortfall
            raise InputError(
                f"{self.aggregator_name} needs at least {needed} clinics, but has {clinics}; add clinics or {fix}"
            )


def _learner_settings(learner: type[Learner], options: dict[str, Any]) -> Options:
    known = learner.settings_kind.model_fields
    if unknown := sorted(options.keys() - known.keys()):
        fix = f"choose from {', '.join(CLIENT + name for name in known)}" if known else "leave it out"
        raise InputError(f"option {CLIENT}{printable(unknown[0], 60)}: {learner.name} has no such option; {fix}")
    try:
        return build_settings([learner.settings_kind], options).parts[0]
    except AggregationError as error:
        raise InputError(str(error).replace("options.", f"option {CLIENT}", 1)) from None


def _rounds_that_fit(
    rounds: int | None, aggregator: AppAggregator, options: dict[str, Any], pinned: bool
) -> int | None:
    """Boosting's option `exchanges` is its rounds plus one for the set-up, so either one sets the other."""
    if "exchanges" not in options or not isinstance(aggregator, Aggregator):
        return rounds
    fitting: int = aggregator.settings_for({"exchanges": options["exchanges"]}).values["exchanges"] - 1
    return fitting if rounds is None else min(rounds, fitting) if pinned else rounds


def _check_fits_us130(options: dict[str, Any], rounds: int) -> None:
    if options.get("intercept") is False:
        raise InputError("option intercept: our model always has one; leave the option out")
    if options.get("exchanges", rounds + 1) != rounds + 1:
        raise InputError("option exchanges: must be the number of rounds plus one; set only one of the two")
