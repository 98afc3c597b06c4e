"""What a class says of its own behaviour, and when that stops holding for a subclass.

`Mean` can promise that a sum is all that it needs. A subclass that only adds options keeps the promise, but one that
replaces a method may do anything. So a promise lapses there, unless the subclass makes it again.
"""

from collections.abc import Collection
from types import FunctionType


def broken_by(kind: type, promise: str, members: Collection[str] | None = None) -> str | None:
    """The first of `members` that was replaced after the attribute `promise` was last set. By default, of all methods.

    >>> class Adding:
    ...     is_linear = True
    ...     def apply(self): ...
    >>> class Squaring(Adding):
    ...     def apply(self): ...
    >>> broken_by(Adding, "is_linear"), broken_by(Squaring, "is_linear")
    (None, 'apply')
    """
    maker = next(base for base in kind.__mro__ if promise in vars(base))
    for subclass in kind.__mro__[: kind.__mro__.index(maker)]:
        for name, value in vars(subclass).items():
            # pydantic gives every model some methods of its own.
            is_method = isinstance(value, FunctionType | property) and not name.startswith(("__", "model_"))
            if hasattr(maker, name) and (is_method if members is None else name in members):
                return name
    return None
