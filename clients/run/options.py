"""A run's options as users write them: the aggregator's, and with `client.` in front, the learner's."""

from collections.abc import Mapping
from typing import Any

from aggregators.errors import OptionError, printable
from aggregators.payloads.fields import Options
from aggregators.pipeline.settings import build_settings
from clients.errors import InputError
from clients.learners.base import Learner
from clients.tasks.task import Task

CLIENT = "client."


def parse_options(pairs: list[str]) -> dict[str, Any]:
    """KEY=VALUE, where a value is a number, true or false if it reads as one.

    >>> parse_options(["trim=2", "rule = median", "client.lr=0.1"])
    {'trim': 2, 'rule': 'median', 'client.lr': 0.1}
    """
    options: dict[str, Any] = {}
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
        if key in options and options[key] != value:
            first, second = (printable(one, 40) for one in (options[key], value))
            raise InputError(f"option {printable(key, 60)}: is given twice, as {first} and as {second}; keep one")
        options[key] = value
    return options


def aggregators_part(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if not key.startswith(CLIENT)}


def learner_settings(learner: type[Learner], options: Mapping[str, Any], task: Task) -> Options:
    """The learner's settings, from its part of the `options`; else those tuned for the task; else its defaults."""
    own = {key.removeprefix(CLIENT): value for key, value in options.items() if key.startswith(CLIENT)}
    known = learner.settings_kind.model_fields
    if unknown := sorted(own.keys() - known.keys()):
        if cause := learner.refused_settings.get(unknown[0]):
            raise InputError(f"option {CLIENT}{unknown[0]}: {cause}")
        fix = f"choose from {', '.join(CLIENT + name for name in known)}" if known else "leave it out"
        raise InputError(f"option {CLIENT}{printable(unknown[0], 60)}: {learner.name} has no such option; {fix}")
    tuned = {key: value for key, value in task.tuned_settings(learner.tuned_as or learner.name).items() if key in known}
    try:
        return build_settings([learner.settings_kind], tuned | own).parts[0]
    except OptionError as error:
        raise InputError(f"option {CLIENT}{error.option}: {error.cause}") from None
