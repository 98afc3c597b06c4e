"""What a run will do, worked out from its `RunSpec` and checked before anyone trains."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import aggregators
from aggregators.errors import AggregationError, OptionError
from aggregators.kernels.screening import FEWEST_CLINICS
from aggregators.payloads.fields import Options
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.contract import Contract
from aggregators.sums.intercept import InterceptAggregator
from aggregators.sums.levels import RareLevelsAggregator
from aggregators.sums.rates import CodeRatesAggregator
from clients.errors import InputError
from clients.learners.base import Job, Learner
from clients.learners.choice import Choice, Named, choose
from clients.learners.defaults import AGGREGATOR_OPTIONS
from clients.methods.base import Method
from clients.methods.catalogue import ClientHalf, planned_options
from clients.privacy.levels import RARE_LEVELS
from clients.privacy.policy import NO_POLICY
from clients.privacy.settings import COLLUDERS_OPTION, MIN_CELL, Privacy
from clients.privacy.stages import private_stages, require_the_sum
from clients.run.aggregating import Aggregating, fitting_aggregators
from clients.run.closing import EvaluateBySums, FiguresAggregator, Intercept
from clients.run.options import CLIENT, aggregators_part, learner_settings
from clients.run.rates import CODE_RATES, require_no_epsilon
from clients.run.screening import obstacle_to_screening, require_screenable, with_warnings
from clients.run.spec import RunSpec
from clients.run.stages import Calibrate, Evaluate, SetUp, Train
from clients.stage import Stage
from clients.tasks.agreement import task_terms
from clients.tasks.cohort import Cohort
from clients.tasks.task import ENCODER_VERSION, Task
from clients.us130.task import US130

#: These options are about the other clinics, so a clinic that trains alone has no use for them.
_ABOUT_THE_OTHERS = ("min_clients", "on_invalid", "max_weight", "min_bin_rows", "screen", CLIENT + "prox_mu")
#: These are the run's own options, and no aggregator's.
_ABOUT_PRIVACY = (COLLUDERS_OPTION, MIN_CELL)


@dataclass(frozen=True)
class Plan:
    #: With its model chosen, so that a team's factory is never called again.
    spec: RunSpec
    task: Task
    #: The spec's model; under `epsilon`, with its private learner.
    model: Choice
    aggregator_name: str
    aggregator: Aggregator[Any, Any]
    method: Method
    #: The options that every payload asks for. What the aggregator has pinned overrules them.
    wishes: dict[str, Any]
    #: The aggregator's answer to those wishes. It holds the one value that each option has in this run.
    contract: Contract
    #: The learner's own options.
    settings: Options
    rounds: int
    #: Whether the run ends with an exchange that evaluates the model on held-out rows.
    evaluates: bool
    #: For a baseline: how many clinics' rows it has.
    baseline_of: int | None = None

    @classmethod
    def of(
        cls,
        spec: RunSpec,
        task: Task = US130,
        *,
        exchanges: int | None = None,
        evaluates: bool = False,
        simulated: bool = True,
    ) -> "Plan":
        """Refuses what cannot work.

        Args:
            spec: What was asked for.
            task: What is predicted.
            exchanges: In place of the spec's rounds, the number of all exchanges, as the platform counts them.
            evaluates: Whether to end with an evaluation.
            simulated: Whether the user is the coordinator too, and so may set its device and its limits.
        """
        require_no_epsilon(task, spec.epsilon)
        spec.privacy.require_fit(task.target)
        spec = spec.changed(model=choose(spec.model, task, spec.seed))
        spec.policy.require_model(spec.model.name)
        model, given = spec.privacy.trained_as(spec.model), aggregators_part(spec.options)
        if cause := spec.incompatibility(spec.model.learner):
            raise InputError(f"{cause}; choose another model, or leave that setting out")
        given = {key: value for key, value in given.items() if key not in _ABOUT_PRIVACY}
        try:
            name, method, aggregator, given = Aggregating.of(spec.aggregator, model, given, simulated)
            aggregator = aggregator.on_device(spec.device)
            if spec.epsilon is not None:
                require_the_sum(name, aggregator, method)
                spec.privacy.require_rows_apart(task.known_leaks)
            contract = _first_contract(model, name, method, aggregator, given)
            plan = cls(spec, task, model, name, aggregator, method, given, contract, Options(), 0, evaluates)
            plan = plan._settled(exchanges)
            if spec.secure:
                aggregator.summing(aggregator.settings_for(plan.wishes))
        except OptionError as error:
            raise InputError(f"option {error.option}: {error.cause}") from None
        except AggregationError as error:
            raise InputError(str(error)) from None
        plan.learner.check_options(plan.contract.options, plan.rounds)
        plan.learner.check_target(plan.contract.options, task.target)
        require_screenable(task, plan.contract)
        if method.keep_local:  # only a learner knows its tensors' names, so one is made to check the patterns
            plan.learner(Cohort.empty(task.for_models), plan.job())
        return plan

    def _settled(self, exchanges: int | None) -> "Plan":
        """This plan has no rounds yet, and only the user's options. Returns it with all the rest."""
        learner, contract, given, asked = self.learner, self.contract, self.wishes, self.spec.rounds
        chosen = {*given, *contract.pinned, *(["rounds"] if asked else [])}
        if exchanges is not None and (asked := exchanges - self.exchanges) < learner.min_rounds:
            raise InputError(
                f"{learner.name} with {self.aggregator_name} needs at least {self.exchanges + learner.min_rounds} "
                f"exchanges, but federated_rounds is {exchanges}; raise it"
            )
        if implied := learner.implied_options(contract, chosen, asked):
            given = given | implied
            contract = self.aggregator.contract(given)
        rounds = _rounds(asked, learner, contract, given)
        settings = learner_settings(learner, self.spec.options, self.task)
        usual = _usual_options(learner, contract, self.task) | planned_options(contract, rounds)
        usual |= learner.wishes(contract, rounds, self.seed, self.model.template, self.task.for_models)
        wishes = {key: value for key, value in usual.items() if key not in contract.pinned} | given
        if (fewest := self.privacy.smallest_cell) and learner.family_for(contract) == "histograms":
            wishes |= _without_thin_bins(self.aggregator_name, contract, fewest)
        return replace(self, wishes=wishes, contract=self.aggregator.contract(wishes), settings=settings, rounds=rounds)

    @property
    def learner(self) -> type[Learner]:
        return self.model.learner

    @property
    def seed(self) -> int:
        return self.spec.seed

    @property
    def privacy(self) -> Privacy:
        return self.spec.privacy

    @property
    def half(self) -> ClientHalf:
        return ClientHalf(self.method, self.learner, self.contract)

    @property
    def stages(self) -> list[Stage]:
        """What follows the handshake and the task's rates. The schedule and the number of exchanges come from it."""
        if self.spec.epsilon is not None:
            return private_stages(self.privacy, self.wishes, self.rounds, self.evaluates)
        name, setup = self.aggregator_name, self.contract.setup
        before: list[Stage] = [SetUp(name, len(setup), self.wishes, self.half)] if setup else []
        endings: list[Stage] = [Calibrate(), Intercept(), Evaluate(self.spec.secure), EvaluateBySums()]
        target = self.task.target
        wanted = [target.last_stage, target.evaluated_by] if self.evaluates else [target.last_stage]
        after = [stage for stage in endings if stage.aggregator in wanted]
        reserved = sum(stage.exchanges for stage in after)
        return [*before, Train(name, self.rounds, self.wishes, self.half, reserved, self.spec.patience), *after]

    @property
    def schedule(self) -> list[tuple[str, int]]:
        """Each aggregator in turn, with its number of exchanges."""
        turns = groupby(self.stages, lambda stage: stage.aggregator)
        rates = [(CODE_RATES, 1)] if self.task.rates else []
        levels = [(RARE_LEVELS, 1 + len(rates))] if self.privacy.smallest_cell else []
        return levels + rates + [(name, sum(stage.exchanges for stage in stages)) for name, stages in turns]

    @property
    def exchanges(self) -> int:
        return 1 + sum(count for _, count in self.schedule) + self.privacy.extra_exchanges

    @property
    def sums_by_group(self) -> bool:
        return self.spec.secure and self.aggregator.summing(self.aggregator.settings_for(self.wishes)).grouped

    @property
    def options(self) -> dict[str, Any]:
        """With the values in force: the aggregator's options that were pinned or wished for, and the learner's."""
        chosen = self.contract.pinned | self.wishes.keys()
        aggregators_own = {name: value for name, value in self.contract.options.items() if name in chosen}
        return aggregators_own | {CLIENT + name: value for name, value in self.settings}

    @property
    def option_names(self) -> set[str]:
        return {*self.contract.options, *self.options, MIN_CELL, *([COLLUDERS_OPTION] if self.spec.secure else [])}

    def terms(self) -> dict[str, str]:
        """What the clinics must agree on in the handshake."""
        terms = {
            "model": self.model.name,
            "aggregator": self.aggregator_name,
            "encoder_version": str(ENCODER_VERSION),
            **self.spec.terms(),
            **self.learner.terms(self.model.template, self.task.for_models),
            **self.half.terms(),
            "options": json.dumps(self.options, sort_keys=True, default=lambda number: number.item()),
        }
        # A void exchange shifts all later ones, so a secure run has no schedule: its payloads name their aggregator.
        if not self.spec.secure:
            terms["schedule"] = json.dumps(self.schedule)
        return terms | task_terms(self.task)

    def job(self, client_id: str = "", clinics: int = 1, total_rows: int = 0, salt: str | None = None) -> Job:
        return Job(
            self.contract,
            self.settings,
            self.rounds,
            self.seed,
            client_id,
            clinics,
            total_rows,
            self.model.template,
            self.model.name,
            salt,
            self.baseline_of,
            tuple(self.method.keep_local),
            self.spec.device,
        )

    def among(self, clinics: int) -> "Plan":
        """Once the handshake has counted the clinics: with `screen=warn` by default, if they can be screened."""
        if clinics < FEWEST_CLINICS or self.spec.secure or obstacle_to_screening(self.task, self.contract):
            return self
        return replace(self, wishes=with_warnings(self.wishes, self.aggregator, self.contract))

    def alone(self) -> "Plan":
        """The same training for one clinic by itself, with the model's own aggregator."""
        if self.spec.epsilon is not None:
            return self.without_privacy().alone()
        options = {key: value for key, value in self.options.items() if key not in _ABOUT_THE_OTHERS}
        rounds: int | None = self.rounds
        name, aggregator = self.aggregator_name, self.aggregator
        if own := self.learner.baseline_aggregator or self.learner.default_aggregator:
            name, aggregator = own, aggregators.create(own, **self.aggregator.limits.model_dump())
        contract = aggregator.contract({})
        if contract.dense and rounds == self.learner.rounds_for(self.contract):
            rounds = None  # the usual rounds depend on the aggregator
        # A dense aggregator's options do not define the model, and a team's aggregator may have some that ours lacks.
        known = () if contract.dense else contract.options
        options = {key: value for key, value in options.items() if key in known or key.startswith(CLIENT)}
        alone = self._unguarded.changed(
            aggregator=Named(name, aggregator), options=options, rounds=rounds, secure=False
        )
        return Plan.of(alone, self.task)

    @property
    def _unguarded(self) -> RunSpec:
        """A baseline sends nothing to anyone, so no policy applies to it."""
        return self.spec.changed(policy=NO_POLICY)

    def without_privacy(self) -> "Plan":
        """The same run in the clear, against which the cost of privacy is measured."""
        if self.spec.epsilon is None:
            options = {key: value for key, value in self.spec.options.items() if key not in _ABOUT_PRIVACY}
            plain = self._unguarded.changed(secure=False, options=options)
            if not self.privacy.smallest_cell:
                return replace(self, spec=plain)
            return Plan.of(plain, self.task, evaluates=self.evaluates)
        # The options and the rounds of a private learner suit only noisy steps.
        plain = self._unguarded.changed(
            aggregator=None, options={}, rounds=None, secure=False, epsilon=None, delta=None
        )
        return Plan.of(plain, self.task, evaluates=self.evaluates)

    def require_clinics(self, usable: int, enrolled: int) -> None:
        self.spec.policy.require_clinics(usable)
        self.privacy.require_clinics(usable, self.sums_by_group)
        if quorum := self.aggregator.missed_quorum(self.aggregator.settings_for(self.wishes), enrolled, usable):
            raise InputError(
                f"{self.aggregator_name} needs at least {quorum.clients} clinics, but has {usable}; "
                f"add clinics or {quorum.fix}"
            )


def stage_aggregators(task: Task) -> dict[str, Aggregator[Any, Any]]:
    """Those that only our stages use, and that `aggregators.names()` therefore does not list."""
    ours = (RareLevelsAggregator(), CodeRatesAggregator(), InterceptAggregator(), FiguresAggregator(task.target))
    return {one.name: one for one in ours}


def _first_contract(
    model: Choice, name: str, method: Method, aggregator: Aggregator[Any, Any], given: Mapping[str, Any]
) -> Contract:
    """The contract under the user's own options, which may choose a rule, and so which defaults apply."""
    learner = model.learner
    if cause := ClientHalf(method, learner, aggregator.contract({})).incompatibility():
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


def _without_thin_bins(name: str, contract: Contract, min_cell: int) -> dict[str, int]:
    """A level that is common among all rows may be rare in a tree's node. So clinics hold back such bins too."""
    if contract.options.get("min_bin_rows", 0) >= min_cell:
        return {}
    if "min_bin_rows" in contract.pinned or "min_bin_rows" not in contract.options:
        raise InputError(f"option {MIN_CELL}: {name} does not let clinics hold back thin bins; use boosting_histogram")
    return {"min_bin_rows": min_cell}


def _rounds(asked: int | None, learner: type[Learner], contract: Contract, given: Mapping[str, Any]) -> int:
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
