"""What rules, weightings and optimizers have in common."""

from typing import Any, ClassVar

from aggregators.kernels.devices import Array
from aggregators.payloads.fields import Options
from aggregators.pipeline.promises import broken_by


class Part(Options):
    """An interchangeable part of a dense round. Its fields are options of the aggregator."""

    #: In reports and in the contract. By default, the name of the class.
    name: ClassVar[str]

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        if "name" not in vars(cls):
            cls.name = cls.__name__

    @classmethod
    def promises(cls, name: str) -> Any:
        """The class attribute `name`; or None, if a subclass has replaced a method since it was set."""
        return None if broken_by(cls, name) else getattr(cls, name)

    def realigned(self, state: dict[Any, Any], sources: Array, count: int) -> dict[Any, Any]:
        """Its state when named coefficients come or go, which matters if it keeps a value for each column.

        The first `count` columns are replaced by those at the places `sources`, where -1 is a new column of 0.
        """
        return state
