"""What can go wrong at a clinic. Each message names the cause and the fix."""


class InputError(ValueError):
    """A file or a setting cannot be used.

    >>> import us130_app
    >>> us130_app.load("nowhere.csv")
    Traceback (most recent call last):
    clients.errors.InputError: nowhere.csv: does not exist; check the path
    """


class RunError(RuntimeError):
    """The federation cannot go on, or this clinic cannot go on in it.

    >>> import us130_app
    >>> us130_app.run_local(lambda session, rows: session.send("mean", {}), {"north": []})  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    clients.errors.RunError: round 1 of mean failed: no usable payload: ...
    """
