"""Which mods an aggregator's contract calls for."""

from collections.abc import Sequence

from clients.learners.base import Learner
from clients.learners.descent import DescentLearner
from clients.messages import Mod
from clients.methods.scaffold import Scaffold
from clients.methods.signals import Signals


def training_mods(learner: Learner, on_the_update: Sequence[Mod]) -> list[Mod]:
    """In the order in which a message passes them. `on_the_update` are the clinic's own."""
    contract = learner.job.contract
    mods: list[Mod] = [Signals(learner), *on_the_update]
    if isinstance(learner, DescentLearner):
        if "control_delta" in contract.fields:
            mods.append(Scaffold(learner))
        mods.append(learner.dialect)
    return mods
