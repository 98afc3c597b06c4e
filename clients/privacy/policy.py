"""A clinic's floor of privacy. Whoever starts a run may ask for more, and never gets less."""

import math
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from aggregators.errors import printable
from clients.errors import InputError
from clients.privacy.settings import DEFAULT_DELTA
from clients.tasks.task_file import read_toml

POLICY_FILE = "policy.toml"
_COUNT = "a whole number, such as 10"


class PolicyError(InputError):
    """A run would go below the policy. Its text names the key, and holds nothing of the rows."""


def _key(default: Any, allowed: str, example: str, meaning: str) -> Any:
    """`allowed` ends the sentence "It must be ...". `example` and `meaning` are written into a new policy file."""
    return Field(default, title=allowed, examples=[example], description=meaning)


class Policy(BaseModel):
    """The keys of policy.toml. One that is left out asks for nothing.

    >>> Policy.of({"secure": True}).require_run(secure=False, epsilon=None, delta=None)
    Traceback (most recent call last):
    clients.privacy.policy.PolicyError: the policy has secure = true, but this run is not secure; turn secure on
    """

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    format_version: Literal[1] = _key(
        1, "1; a later one needs a newer flnet-aggregators", "1", "The form of this file."
    )
    secure: bool = _key(
        False,
        "true or false",
        "true",
        "If true, every number that the clinic computes is masked, so the coordinator can read only totals over at "
        "least three clinics.",
    )
    max_epsilon: Annotated[float, Field(ge=0.01, le=1000)] | None = _key(
        None,
        "a number from 0.01 to 1000",
        "1.0",
        "Every run must give each patient differential privacy, with at most this epsilon. Smaller is more private. "
        "It holds for one run, and further runs add to it.",
    )
    max_delta: Annotated[float, Field(ge=1e-15, le=0.01)] | None = _key(
        None,
        "a number from 1e-15 to 0.01",
        "1e-06",
        "The largest delta of that guarantee, which is about the chance that it fails. Keep it far below one over "
        "the number of patients.",
    )
    min_clinics: Annotated[int, Field(ge=0)] = _key(
        0,
        _COUNT,
        "3",
        "The fewest clinics in any total. If others leave and too few remain, the clinic sends nothing more.",
    )
    min_patients: Annotated[int, Field(ge=0)] = _key(
        0, _COUNT, "100", "With fewer patients of its own, the clinic stays out of the training."
    )
    min_cell: Annotated[int, Field(ge=0)] = _key(
        0,
        _COUNT,
        "10",
        "Levels and score bins with fewer patients are merged with others before anything is summed. That makes it "
        "harder to pick a patient out of a total, but only epsilon is a guarantee.",
    )
    models: Annotated[list[str], Field(min_length=1)] | None = _key(
        None,
        'a list of names, such as ["logistic"]',
        '["logistic", "mlp"]',
        "The only models that the clinic trains, or predicts with.",
    )
    upload_rows: bool = _key(
        True,
        "true or false",
        "false",
        "If false, no output that the platform stores holds a row. The tool then gives no predictions, since those "
        "are each row's id and risk.",
    )

    @classmethod
    def of(cls, given: Any) -> Self:
        """From a file, a dict of its keys, or None for no policy."""
        if isinstance(given, cls):
            return given
        try:
            if isinstance(given, str | Path):
                return cls.model_validate(read_toml(Path(given), "policy file"))
            if given is None or isinstance(given, Mapping):
                return cls.model_validate(dict(given or {}))
            cause = 'give the path of a policy file, or a dict such as {"secure": True}'
        except OSError as error:
            cause = f"{error.strerror}; give a file such as the {POLICY_FILE} that `us130 new-tool --secure` writes"
        except InputError as error:
            cause = str(error)
        except ValidationError as error:
            cause = cls._fault(str(error.errors()[0]["loc"][0]))
        raise PolicyError(f"{printable(given) if isinstance(given, str | Path) else 'policy'}: {cause}")

    @classmethod
    def _fault(cls, key: str) -> str:
        if key in cls.model_fields:
            return f"{key} must be {cls.model_fields[key].title}"
        near = get_close_matches(key.lower(), cls.model_fields, n=1)
        fix = f"write {near[0]}" if near else f"choose from {', '.join(cls.model_fields)}, under no [heading]"
        return f"there is no key '{printable(key, 60)}'; {fix}"

    def defaults(
        self, secure: bool = False, epsilon: float | None = None, delta: float | None = None, model: str = "logistic"
    ) -> dict[str, Any]:
        """For settings that a run leaves out: the policy's own value, wherever it forbids these usual defaults.

        >>> Policy(secure=True, max_epsilon=2, max_delta=1e-5).defaults()
        {'secure': True, 'epsilon': 2.0}
        """
        own: dict[str, Any] = {"secure": True} if self.secure and not secure else {}
        if self.max_epsilon and (epsilon or math.inf) > self.max_epsilon:
            own["epsilon"] = self.max_epsilon
        if self.max_delta and (delta or DEFAULT_DELTA) > self.max_delta:
            own["delta"] = self.max_delta
        if self.models and model not in self.models:
            own["model"] = self.models[0]
        return own

    def require_run(self, secure: bool, epsilon: float | None, delta: float | None) -> None:
        breaches = ["secure = true, but this run is not secure; turn secure on"] if self.secure and not secure else []
        for name, most, value in (("epsilon", self.max_epsilon, epsilon), ("delta", self.max_delta, delta)):
            if most and not epsilon:
                breaches.append(f"max_{name} = {most:g}, but this run has no differential privacy; set epsilon")
            elif most and not (value or DEFAULT_DELTA) <= most:
                breaches.append(f"max_{name} = {most:g}, but this run's is {value or DEFAULT_DELTA}; lower {name}")
        if breaches:
            raise _breach(". It also has ".join(breaches))

    def require_min_cell(self, min_cell: int) -> None:
        if min_cell < self.min_cell:
            raise _breach(f"min_cell = {self.min_cell}, but this run's is {min_cell}; raise it, or leave it out")

    def require_model(self, name: str) -> None:
        if self.models and name not in self.models:
            listed = printable(", ".join(self.models), 500)
            raise _breach(f"models = [{listed}], but this run's is {printable(name, 100)}; use one that is listed")

    def require_clinics(self, clinics: int) -> None:
        if clinics < self.min_clinics:
            raise _breach(f"min_clinics = {self.min_clinics}, but a sum would cover only {clinics}; add clinics")

    def require_patients(self, patients: int) -> None:
        if patients < self.min_patients:
            raise _breach(f"min_patients = {self.min_patients}, but this clinic has fewer; it needs more to take part")

    def require_session(self) -> None:
        """A `Session` sees only arrays, so it refuses the keys that it could not keep."""
        for key in ("max_epsilon", "max_delta", "min_patients", "min_cell", "models"):
            if getattr(self, key):
                raise _breach(
                    f"{key}, which a Session cannot keep, since it sees arrays and no patients; "
                    "use a tool from `us130 new-tool`, or a policy without that key"
                )


def _breach(text: str) -> PolicyError:
    return PolicyError(f"the policy has {text}")


NO_POLICY = Policy()
