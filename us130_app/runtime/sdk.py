"""All that this package takes from the FL-Net SDK."""

from typing import Any

import aggregators.sdk  # noqa: F401  (it makes importing the SDK safe beside a foreign .env)

# isort: split
from pyfedappwrap.engine.config.config import ModeType
from pyfedappwrap.engine.config.system_config import system_settings
from pyfedappwrap.engine.federated import FLNetLocalParticipantConfigDTO, FLNetLocalTestConfigDTO
from pyfedappwrap.engine.helper.url_helper import replace_domain
from pyfedappwrap.engine.observer.subject import Subject
from pyfedappwrap.engine.service.socket.messages.federated import SendFederatedFinishRunDTO
from pyfedappwrap.engine.service.upload.helper import is_remote_resource
from pyfedappwrap.engine.tests.federated.runner import LocalFederatedRunner
from pyfedappwrap.learning.federated import BaseFederatedApp
from pyfedappwrap.learning.metrics import MetricName
from pyfedappwrap.learning.run_runfig import AppConfig, AppInputConfig, AppOutputConfig, NoInputConfig

__all__ = [
    "AppConfig",
    "AppInputConfig",
    "AppOutputConfig",
    "BaseFederatedApp",
    "FLNetLocalParticipantConfigDTO",
    "FLNetLocalTestConfigDTO",
    "LocalFederatedRunner",
    "MetricName",
    "ModeType",
    "NoInputConfig",
    "SendFederatedFinishRunDTO",
    "Subject",
    "is_remote_resource",
    "new_engine",
    "replace_domain",
    "system_settings",
]


def new_engine(runner: type[LocalFederatedRunner]) -> Any:
    """The engine that connects a tool to the platform. Simulations never need it, so it is imported only here."""
    from pyfedappwrap.engine.runtime import FedDBEngine
    from pyfedappwrap.engine.worker import federated_worker_manager

    # The engine has no setting for the class that carries out its federated runs.
    federated_worker_manager.LocalFederatedRunner = runner  # type: ignore[misc]
    return FedDBEngine()
