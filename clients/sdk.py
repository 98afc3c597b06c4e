"""All that this package takes from the FL-Net SDK."""

import aggregators.sdk  # noqa: F401  (it makes importing the SDK safe beside a foreign .env)

# isort: split
from pyfedappwrap.engine.config.system_config import system_settings

__all__ = ["system_settings"]
