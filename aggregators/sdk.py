"""The first import of the FL-Net SDK, made safe in any working directory."""

from pydantic_settings import BaseSettings

# The SDK reads ./.env on import and raises on any key that is not its own. Its settings class
# inherits this switch, so it keeps the keys that it knows and passes over another program's.
_strictness = BaseSettings.model_config["extra"]
BaseSettings.model_config["extra"] = "ignore"
try:
    from pyfedappwrap.engine.federated import AppAggregator, FLNetSerializer
finally:
    BaseSettings.model_config["extra"] = _strictness

__all__ = ["AppAggregator", "FLNetSerializer", "secure_count"]


def secure_count(count: float) -> int:
    """A count as the platform lets it be published: rounded up, and 0 below 100."""
    from pyfedappwrap.learning import privacy  # its package loads pandas, which most rounds never need

    return privacy.secure_count(int(count))
