"""One whole run, in a process of its own, with whichever version of the package is on PYTHONPATH.

`rounds.py` starts it with a function's name and arguments as JSON, and reads the measurements from the last line.
"""

import base64
import copy
import hashlib
import itertools
import json
import logging
import os
import resource
import sys
import tempfile
import time

import numpy as np
import psutil
from contenders import workload

import us130_app
from aggregators.sdk import AppAggregator

#: Of the real table.
ROWS = 101_766


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def digest(arrays):
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(np.ascontiguousarray(array))
    return hashed.hexdigest()


def timed_rounds(exchange, rounds):
    """A clinic's last reply, and the clock around its rounds. A further one comes first, since it may compile."""
    exchange()
    started = time.perf_counter()
    for _ in range(rounds):
        reply = exchange()
    return reply, (started, time.perf_counter())


def a_round(clocks, rounds):
    """Rounds overlap, since one clinic sends while another still reads. So only all of them together have a length."""
    return (np.max(clocks) - np.min(clocks)) / rounds


def session(clinics, parameters, secure, rounds):
    models, sizes = workload(clinics, parameters)

    def work(session, place):
        payload = {"n_samples": sizes[place], "state_dict": models[place]}
        return timed_rounds(lambda: session.send("fedavg", payload)["state_dict"], rounds)

    before = psutil.Process().memory_info().rss / 1e6
    means, times = zip(*us130_app.run_local(work, list(range(clinics)), secure=secure).values(), strict=True)
    peak = peak_megabytes()
    assert len(means) == clinics
    for name in models[0]:
        expected = np.average([model[name] for model in models], 0, sizes)
        assert all(np.abs(mean[name] - expected).max() < 1e-5 for mean in means)
    model = digest(means[0][name] for name in models[0])
    return {"seconds": a_round(times, rounds), "megabytes": peak, "extra": peak - before, "model": model}


def carriage(clinics, parameters, secure, rounds, carried):
    """The SDK alone, with ready-made texts as long as a session's, and an aggregator that does nothing.

    If `carried`, it sends in recycled memory, as it does in a simulation.
    """
    from us130_app.runtime import sdk
    from us130_app.runtime.allocator import keep_freed_memory
    from us130_app.runtime.carrier import Carrier
    from us130_app.runtime.runner import blank_app
    from us130_app.runtime.thrift import CarriedClinic, CarriedCoordinator

    def texts(count, number_bytes):
        size = parameters // count * number_bytes
        return {f"layer{place}": base64.b64encode(os.urandom(size)).decode() for place in range(count)}

    class Idle(AppAggregator):
        def aggregate(self, data, n_clients=None, meta=None):
            return {} if meta.communication_id == "last" else reply

    class Runner(sdk.LocalFederatedRunner):
        def build_input(self, app, participant):
            return sdk.NoInputConfig()

    class CarriedRunner(Runner):
        def configure_app(self, app, participant):
            super().configure_app(app, participant)
            app.communicator = CarriedClinic(app.communicator, carrier)

        def _build_aggregator_communicator(self):
            return CarriedCoordinator(super()._build_aggregator_communicator(), carrier)

    def work(app):
        numbers = itertools.count()
        send = app.communicator.aggregate
        _, times = timed_rounds(lambda: send(dict(payload), "idle", f"round-{next(numbers)}"), rounds)
        send({}, "idle", "last")  # the SDK writes the last reply to a file
        return times

    keep_freed_memory()
    logging.disable(logging.WARNING)
    carrier = Carrier()
    payload, reply = texts(1, 8) if secure else texts(20, 4), texts(20, 4)
    apps = {f"clinic_{place}": copy.deepcopy(blank_app()) for place in range(clinics)}
    for app in apps.values():
        app.work = work
    with tempfile.TemporaryDirectory() as folder:
        shared = {"base_dir": folder, "hyper_params": {"federated_rounds": rounds + 2}}
        roles = [{"participant_id": name, "role": "CLIENT" if n else "AGGREGATOR"} for n, name in enumerate(apps)]
        config = {"participants": [role | shared for role in roles], "timeout": 600, "max_polls": 10**6}
        kind = CarriedRunner if carried else Runner
        runner = kind(sdk.FLNetLocalTestConfigDTO.model_validate(config), {"idle": Idle()})
        carrier.serve_during(lambda: runner.run(apps))
    return {"seconds": a_round([app.outcome for app in apps.values()], rounds)}


def simulation(model, clinics):
    dataset = us130_app.load() if os.environ.get("US130_DATA") else us130_app.load("synthetic", rows=ROWS)
    federation = us130_app.partition(dataset, clinics, "round-robin")
    started = time.perf_counter()
    result = us130_app.simulate(federation, model, baselines=False)
    seconds = time.perf_counter() - started
    assert not result.run.failures
    scores = result.model.probabilities(federation.test)
    return {"seconds": seconds, "bytes": result.run.bytes_sent, "model": digest([scores])}


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv[1])
    print(json.dumps({job.__name__: job for job in (session, carriage, simulation)}[name](*arguments)))
