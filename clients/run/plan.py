"""What a run will do, checked before anyone trains."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from numbers import Integral
from typing import Any

import aggregators
from aggregators.errors import AggregationError, OptionError
from aggregators.payloads.fields import Options
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.contract import Contract
from aggregators.registry import as_aggregator
from clients.errors import InputError
from clients.learners.base import Job, Learner
from clients.learners.choice import Choice, choose
from clients.learners.defaults import AGGREGATOR_OPTIONS
from clients.learners.linear.averaged import LinearLearner
from clients.methods import fedcrf
from clients.privacy.learners import PrivateLearner
from clients.privacy.settings import COLLUDERS_OPTION, Privacy
from clients.privacy.stages import CALIBRATION_PARTS, private_stages, require_the_sum
from clients.run.options import CLIENT, aggregators_part, learner_settings
from clients.run.stages import Calibrate, Cluster, Evaluate, SetUp, Stage, Train
from clients.tasks.agreement import task_terms
from clients.tasks.task import ENCODER_VERSION, Task
from clients.us130.task import US130

#: These options are about the other clinics, so a clinic that trains alone has no use for them.
_ABOUT_THE_OTHERS = ("min_clients", "on_invalid", "max_weight", "min_bin_rows", CLIENT + "prox_mu")


def fitting_aggregators(learner: type[Learner]) -> list[str]:
    return [name for name in aggregators.names() if not learner.incompatibility(aggregators.create(name).contract({}))]


@dataclass(frozen=True)
class Plan:
    model: Choice
    aggregator_name: str
    aggregator: Aggregator[Any, Any]
    #: The options that every payload asks for. What the aggregator has pinned overrules them.
    wishes: dict[str, Any]
    #: The aggregator's answer to those wishes. It holds the one value that each option has in this run.
    contract: Contract
    settings: Options
    rounds: int
    seed: int
    #: Whether the run ends with an exchange that evaluates the model on held-out rows.
    evaluates: bool
    task: Task
    privacy: Privacy
    #: For a baseline: how many clinics' rows it has.
    baseline_of: int | None = None

    @property
    def learner(self) -> type[Learner]:
        return self.model.learner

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
        extra: Mapping[str, Any] | None = None,
        task: Task = US130,
        privacy: Privacy | None = None,
    ) -> "Plan":
        """`rounds` counts training rounds. `exchanges` counts everything, as the platform's `federated_rounds` does."""
        privacy = privacy or Privacy()
        model = privacy.trained_as(choose(model, task, seed))
        learner, template = model.learner, model.template
        name, given = aggregator or model.default_aggregator, aggregators_part(options or {})
        privacy = replace(privacy, colluders=given.pop(COLLUDERS_OPTION, privacy.colluders))
        try:
            instance = as_aggregator(extra[name]) if extra and name in extra else aggregators.create(name)
            if privacy.epsilon is not None:
                require_the_sum(name, instance)
                privacy.require_rows_apart(task.known_leaks)
            contract = _first_contract(model, name, instance, given)
            chosen = {*given, *contract.pinned} if rounds is None else {*given, *contract.pinned, "rounds"}
            if exchanges is not None:
                overhead = 2 + len(contract.setup) + evaluates + privacy.extra_exchanges
                overhead += 0 if privacy.epsilon is None else CALIBRATION_PARTS
                rounds = _rounds_within(exchanges, overhead, learner, name)
            if implied := learner.implied_options(contract, chosen, rounds):
                given |= implied
                contract = instance.contract(given)
            rounds, seed = _rounds(rounds, learner, contract, given), int(seed)
            settings = learner_settings(learner, options or {}, task)
            usual = _usual_options(learner, contract, task) | learner.wishes(contract, rounds, seed, template, task)
            wishes = {key: value for key, value in usual.items() if key not in contract.pinned} | given
            contract = instance.contract(wishes)
            if privacy.secure:
                instance.summing(instance.settings_for(wishes))
        except OptionError as error:
            raise InputError(f"option {error.option}: {error.cause}") from None
        except AggregationError as error:
            raise InputError(str(error)) from None
        learner.check_options(contract.options, rounds)
        return cls(model, name, instance, wishes, contract, settings, rounds, seed, evaluates, task, privacy)

    @property
    def stages(self) -> list[Stage]:
        """What follows the handshake. The schedule and the number of exchanges both come from this list."""
        if self.privacy.epsilon is not None:
            return private_stages(self.privacy, self.wishes, self.rounds, self.evaluates)
        name, setup = self.aggregator_name, self.contract.setup
        stages: list[Stage] = [Train(name, self.rounds, self.wishes), Calibrate()]
        if setup:
            stages.insert(0, (Cluster if setup == fedcrf.SETUP else SetUp)(name, len(setup), self.wishes))
        if self.evaluates:
            stages.append(Evaluate())
        return stages

    @property
    def schedule(self) -> list[tuple[str, int]]:
        """Each aggregator in turn, with its number of exchanges."""
        turns = groupby(self.stages, lambda stage: stage.aggregator)
        return [(name, sum(stage.exchanges for stage in stages)) for name, stages in turns]

    @property
    def exchanges(self) -> int:
        return 1 + sum(stage.exchanges for stage in self.stages) + self.privacy.extra_exchanges

    @property
    def options(self) -> dict[str, Any]:
        """With the values in force: the aggregator's options that were pinned or wished for, and the learner's."""
        chosen = self.contract.pinned | self.wishes.keys()
        aggregators_own = {name: value for name, value in self.contract.options.items() if name in chosen}
        return aggregators_own | {CLIENT + name: value for name, value in self.settings}

    @property
    def option_names(self) -> set[str]:
        return {*self.contract.options, *self.options, *([COLLUDERS_OPTION] if self.privacy.secure else [])}

    def terms(self) -> dict[str, str]:
        """What the clinics must agree on in the handshake."""
        terms = {
            "model": self.model.name,
            "aggregator": self.aggregator_name,
            "encoder_version": str(ENCODER_VERSION),
            "seed": str(self.seed),
            **self.learner.terms(self.model.template, self.task),
            "options": json.dumps(self.options, sort_keys=True, default=lambda number: number.item()),
        }
        # A void exchange shifts all later ones, so a secure run has no schedule: its payloads name their aggregator.
        if not self.privacy.secure:
            terms["schedule"] = json.dumps(self.schedule)
        return terms | task_terms(self.task) | self.privacy.terms()

    def job(self, client_id: str = "", clinics: int = 1, total_rows: int = 0) -> Job:
        run = (self.contract, self.settings, self.rounds, self.seed)
        return Job(
            *run, client_id, clinics, total_rows, self.model.template, self.model.name, baseline_of=self.baseline_of
        )

    def alone(self) -> "Plan":
        """The same training for one clinic by itself, with the model's own aggregator."""
        if self.privacy.epsilon is not None:
            return self.without_privacy().alone()
        options = {key: value for key, value in self.options.items() if key not in _ABOUT_THE_OTHERS}
        rounds: int | None = self.rounds
        name, aggregator = self.aggregator_name, self.aggregator
        if self.learner.default_aggregator:
            name = self.learner.default_aggregator
            if name == "linear" and issubclass(self.learner, LinearLearner):
                # The SDK carries named numbers slowly. So take the same mean of one packed array.
                name = "linear_svm"
            aggregator = aggregators.create(name, **self.aggregator.limits.model_dump())
        if isinstance(aggregator, aggregators.DenseAggregator):
            # A dense aggregator only combines models, so neither its options nor its usual rounds carry over.
            options = {key: value for key, value in options.items() if key.startswith(CLIENT)}
            rounds = None if rounds == self.learner.rounds_for(self.contract) else rounds
        # The run's aggregator may be a team's, with options that ours lacks.
        known = aggregator.contract({}).options
        options = {key: value for key, value in options.items() if key in known or key.startswith(CLIENT)}
        extra = {name: aggregator}
        return Plan.build(self.model, name, options, rounds=rounds, seed=self.seed, extra=extra, task=self.task)

    def without_privacy(self) -> "Plan":
        """The same run in the clear, against which the cost of privacy is measured."""
        if issubclass(self.learner, PrivateLearner):  # its options and rounds suit only noisy steps
            model = replace(self.model, learner=self.learner.without_noise)
            return Plan.build(model, seed=self.seed, evaluates=self.evaluates, task=self.task)
        return replace(self, privacy=Privacy())

    def require_clinics(self, usable: int, enrolled: int) -> None:
        settings = self.aggregator.settings_for(self.wishes)
        if self.privacy.secure:
            self.privacy.require_clinics(usable, self.aggregator.summing(settings).grouped)
        if quorum := self.aggregator.missed_quorum(settings, enrolled, usable):
            raise InputError(
                f"{self.aggregator_name} needs at least {quorum.clients} clinics, but has {usable}; "
                f"add clinics or {quorum.fix}"
            )


def _first_contract(model: Choice, name: str, aggregator: Aggregator[Any, Any], given: Mapping[str, Any]) -> Contract:
    """The contract under the user's own options, which may choose a rule, and so which defaults apply."""
    learner = model.learner
    if cause := learner.incompatibility(aggregator.contract({})):
        fitting = ", ".join(fitting_aggregators(learner))
        fix = f"use one of {fitting}" if fitting else f"use an aggregator that takes {' or '.join(learner.families)}"
        raise InputError(f"the model {model.name} cannot be trained with {name}: {cause}; {fix}")
    try:
        return aggregator.contract(given)
    except OptionError as error:
        if error.option in learner.settings_kind.model_fields and error.option not in aggregator.contract({}).options:
            raise InputError(
                f"option {error.option}: {name} has none; for the clinics' own, write {CLIENT}{error.option}"
            ) from None
        raise


def _rounds_within(exchanges: int, overhead: int, learner: type[Learner], name: str) -> int:
    if exchanges - overhead < learner.min_rounds:
        raise InputError(
            f"{learner.name} with {name} needs at least {overhead + learner.min_rounds} exchanges, "
            f"but federated_rounds is {exchanges}; raise it"
        )
    return exchanges - overhead


def _rounds(asked: int | None, learner: type[Learner], contract: Contract, given: Mapping[str, Any]) -> int:
    if asked is not None and (not isinstance(asked, Integral) or asked < 1):
        raise InputError("rounds: must be a whole number of at least 1")
    # Boosting's option `exchanges` counts its rounds and its set-up, so setting it sets the rounds too.
    if contract.setup and "exchanges" in contract.pinned | given.keys():
        fitting = contract.options["exchanges"] - len(contract.setup)
        if asked is None or "exchanges" in contract.pinned:
            asked = min(asked or fitting, fitting)
    return int(min(asked or learner.rounds_for(contract), learner.max_rounds))


def _usual_options(learner: type[Learner], contract: Contract, task: Task) -> dict[str, Any]:
    """The options that suit the task, for each method that the aggregator is made of."""
    usual: dict[str, Any] = {}
    table = task.tuned_options() or AGGREGATOR_OPTIONS
    for method in contract.methods:
        usual |= table.get(method, {}).get(learner.tuned_as or learner.name, {})
    # A team's method may have the name of one of ours, and other options.
    return {name: value for name, value in usual.items() if name in contract.options}
