"""The FL-Net app that the simulator and the deployed tool have in common."""

from abc import ABC
from typing import Any, TypeVar

from pydantic.dataclasses import dataclass

import clients  # noqa: F401  (imports the SDK safely)
from clients.run.clinic import Clinic, Trained
from clients.run.exchange import Exchange, refuse_privacy_switches

# isort: split
from pyfedappwrap.learning.federated import BaseFederatedApp
from pyfedappwrap.learning.run_runfig import AppConfig, AppInputConfig, AppOutputConfig


@dataclass
class RunConfig(AppConfig):
    #: The SDK's aggregator loop reads its number of exchanges from this field.
    federated_rounds: int = 1


Config = TypeVar("Config", bound=RunConfig)
Input = TypeVar("Input", bound=AppInputConfig)
Output = TypeVar("Output", bound=AppOutputConfig)


class ClinicApp(BaseFederatedApp[Config, Input, Output], ABC):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def configure_federation(self, **federation: Any) -> None:
        # Raised here, before the runner starts a thread, the refusal leaves no aggregator waiting.
        refuse_privacy_switches()
        super().configure_federation(**federation)

    def take_part(self, clinic: Clinic) -> Trained:
        assert self.config is not None
        ids = (self.federated_client_id, self.federated_aggregator_id)
        return clinic.run(Exchange(self.communicator, *ids, self.config.federated_rounds))
