"""What can go wrong at a clinic. Each message names the cause and the fix."""


class InputError(ValueError):
    """A file or a setting cannot be used."""


class RunError(RuntimeError):
    """The federation cannot go on, or this clinic cannot go on in it."""
