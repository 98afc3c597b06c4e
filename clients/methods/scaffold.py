"""SCAFFOLD's client half (Karimireddy et al. 2020): every local step is corrected by c - c_k."""

from clients.learners.descent import DescentLearner
from clients.learners.dialect import Parameters, plus
from clients.messages import Message, Reply, Send


class Scaffold:
    def __init__(self, learner: DescentLearner) -> None:
        self.learner = learner
        #: c and c_k. Both start at 0, which an empty dict stands for.
        self.server_control: Parameters = {}
        self.own_control: Parameters = {}

    def __call__(self, message: Message, send: Send) -> Reply:
        learner = self.learner
        # Option II of the paper: c_k becomes the mean gradient along the local path.
        path = learner.step_size * learner.job.settings.steps
        change = {name: -message["delta"][name] / path - self.server_control.get(name, 0) for name in learner.trainable}
        reply = send(message | {"control_delta": change})
        self.server_control = learner.dialect.tensors({"delta": reply.get("control")}, "delta", learner.trainable)
        if reply.accepted:  # the server's c holds only the changes that it took
            self.own_control = plus(change, self.own_control)
        learner.correction = {name: c - self.own_control.get(name, 0) for name, c in self.server_control.items()}
        return reply
