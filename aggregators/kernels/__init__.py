"""Pure mathematics on arrays: no pydantic, no SDK, no I/O."""
