"""The FL-Net app that the simulator and the deployed tool have in common."""

from abc import ABC
from typing import Any, TypeVar

from pydantic.dataclasses import dataclass

from clients.run.clinic import Clinic, Trained
from clients.run.exchange import Exchange, refuse_privacy_switches
from us130_app.runtime.sdk import AppConfig, AppInputConfig, AppOutputConfig, BaseFederatedApp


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
        return clinic.run(Exchange.of(self, self.config.federated_rounds))
