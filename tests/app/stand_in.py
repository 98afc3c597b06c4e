"""The platform on loopback, for real `python -m main` processes: its websocket, its uploads and its files.

The messages follow the platform's public source. Only the controller is the SDK's own.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from platform_run import Controller, form_parts, respond, serving
from websockets import ConnectionClosed
from websockets.sync.server import serve

import us130_app

API_KEY = "the-api-key"
BLANK_ENTRY = {
    **dict.fromkeys(("slug", "sourceUrl", "shortDescription")),
    "name": "New tool",
    "type": "ANALYSIS",
    "longDescription": "",
    "appConfig": {"hyperparams": [], "input": [], "output": []},
}


def addresses(websocket, http):
    """Every address that the SDK knows. Its defaults name hosts that no test may reach."""
    urls = ["FL_RUN__CONTROLLER_COMM_URL", "KEYCLOAK__URL", "KEYCLOAK__REDIRECT_URI"]
    urls += [f"FL_TEST__DOCKERIZED_{name}_URL" for name in ("CONTROLLER_ORCH", "CONTROLLER_COMM", "RELAY")]
    return dict.fromkeys(urls, http) | {"WS_URL": websocket, "HTTP_URL": http, "DOCKER_HOST_INTERNAL": "127.0.0.1"}


def image_of(repository, model, image):
    """What the pipeline builds: it unpacks the model into ./model, and Docker leaves out what .dockerignore lists."""
    shutil.copytree(repository, image)
    (image / "model").mkdir(exist_ok=True)
    for name, content in model.items():
        (image / "model" / name).write_bytes(content)
    for pattern in (image / ".dockerignore").read_text().splitlines():
        if pattern and not pattern.startswith("#"):
            for path in list(image.glob(pattern)):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    return image


@dataclass
class Container:
    """One process of the tool, and what the platform has had from it since its last task began."""

    folder: Path
    volumes: Path
    process: subprocess.Popen = None
    socket: object = None
    messages: list = field(default_factory=list)
    outputs: dict = field(default_factory=dict)
    model: dict = field(default_factory=dict)
    ended: bool = False
    error: str | None = None

    def tell(self, kind, message, run_type="NOT_DEFINED"):
        self.socket.send(json.dumps({"type": kind, "runType": run_type, "message": message}))

    def begin(self, kind, message, run_type):
        self.messages, self.outputs, self.model, self.ended, self.error = [], {}, {}, False, None
        self.tell(kind, message, run_type)

    def said(self, kind):
        return [message["message"] for message in self.messages if message["type"] == kind]


class Platform:
    def __init__(self, scratch):
        self.scratch, self.containers, self.files = scratch, {}, {}
        self.controller, self._changed, self._runs = Controller(), threading.Condition(), 0
        #: Those in the federated run that is under way.
        self._members = []

    def start(self, name, folder, code=None, file=None):
        """With the variables that the platform sets. `code` is where the package lies, if not in this repository.

        A `file` is in the input volume from the start.
        """
        volumes = self.scratch / name
        (volumes / "input").mkdir(parents=True)
        if file:
            shutil.copyfile(file, volumes / "input/export.csv")
        environment = addresses(f"{self.websocket}/{name}/", self.http) | {
            "HTTP_URL": f"{self.http}/{name}/",
            "APP_ID": "7",
            "APP_API_KEY": API_KEY,
            "DATA_DIR": str(volumes / "input"),
            "OUTPUT_DIR": str(volumes / "output"),
            "ENABLE_LOCAL_RESULT_SAVING": "true",
            "DEV_MODE": "false",
            "PYTHONPATH": str(code or Path(us130_app.__file__).parents[1]),
        }
        kept = ("PATH", "HOME", "PYTHONPYCACHEPREFIX")
        inherited = {key: value for key, value in os.environ.items() if key in kept or "_THREADS" in key}
        container = self.containers[name] = Container(folder, volumes)
        with (volumes / "log").open("w") as log:
            container.process = subprocess.Popen(
                [sys.executable, "-m", "main"], cwd=folder, env=inherited | environment, stdout=log, stderr=log
            )
        return container

    def wait(self, condition, containers):
        """Until `condition` holds for each of the containers, or its process is gone."""

        def holds():
            return all(condition(one) or one.process.poll() is not None for one in containers)

        with self._changed:
            for _ in range(240):
                if self._changed.wait_for(holds, 0.5):
                    return
        raise TimeoutError("\n".join((one.volumes / "log").read_text()[-2000:] for one in containers))

    def train(self, files, hyperparameters):
        """`files` has each container's file, or None. The first coordinates, and all get new pseudonyms."""
        ids, self._runs = [secrets.token_hex(8) for _ in files], self._runs + 1
        self._members = [self.containers[name] for name in files]
        self.controller.open_run(ids)
        for container, file, own in zip(self._members, files.values(), ids, strict=True):
            coordinates = own == ids[0]
            if file:
                shutil.copyfile(file, container.volumes / "input/export.csv")
            participant = {
                "participantId": own,
                "role": "AGGREGATOR" if coordinates else "CLIENT",
                "hyperParams": hyperparameters,
                "inputFilePaths": {"data": "export.csv"} if file else {},
                # The SDK's default lies outside the test's folder.
                "config": {"baseDir": str(container.volumes / own)},
            }
            run = {
                "id": self._runs,
                "participants": [participant],
                "startAggregator": coordinates,
                "aggregatorOnly": coordinates and not file,
                "totalRounds": hyperparameters.get("federated_rounds"),
                "config": {"channel": "c", "coordinatorId": ids[0], "orderClientIds": ids[1:], "timeout": 600},
            }
            run["config"] |= {"pollInterval": 0.05, "maxPolls": 10**6}
            container.begin("START_FEDERATED_RUN", run, "FEDERATED_RUN")
        self.wait(lambda container: container.ended, self._members)
        assert not self.controller.complaints
        return self._members

    def predict(self, container, **parts):
        self._members, self._runs = [], self._runs + 1
        task = {"id": self._runs, "hyperParams": None, "inputData": None, "inputFilePaths": None} | parts
        container.begin("START_PREDICTION", task, "MODEL_RUN")
        self.wait(lambda one: one.ended, [container])
        return container

    def upload(self, content):
        """The URL of a user's file, with its secret."""
        path = f"/files/{secrets.token_hex(8)}"
        self.files[path] = content
        return self.http + path

    def on_connection(self, socket):
        container = self.containers[socket.request.path.split("/")[1]]
        assert socket.request.headers["X-API-Key"] == API_KEY
        container.socket = socket
        container.tell("CONFIG_INITIAL_SEND", BLANK_ENTRY)
        container.tell("CLIENT_STARTED", "Type APP connected")
        with suppress(ConnectionClosed):
            for text in socket:
                with self._changed:
                    self._on_message(container, json.loads(text))
                    self._changed.notify_all()

    def _on_message(self, container, message):
        container.messages.append(message)
        kind, body = message["type"], message["message"]
        if kind in ("UPDATE_RUN", "UPDATE_FEDERATED_RUN", "FINISH_FEDERATED_RUN") and body["status"] == "ERROR":
            container.error = body["error"]
            for member in self._members:  # one participant's error stops them all
                member.process.kill()
                member.process.wait()
        container.ended |= kind in ("FINISH_RUN", "FINISH_FEDERATED_RUN") or container.error is not None

    def on_upload(self, request):
        name, *_, kind = request.path.removeprefix(self.http).partition("?")[0].split("/")[1:]
        container = self.containers[name]
        for part in form_parts(request):
            content, field_name = part.get_payload(decode=True), part.get_param("name", header="content-disposition")
            if field_name == "runId" and int(content) < self._runs:
                return  # the SDK uploads once more after it has said that it finished, when the next run may have begun
            if file := part.get_filename():
                (container.model if kind == "model" else container.outputs)[file] = content
            elif field_name == "fields":
                container.outputs |= json.loads(content)


@contextmanager
def running_platform(scratch):
    platform = Platform(scratch)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            if "/upload/" not in self.path:
                return platform.controller.answer(self)
            if self.headers["X-API-Key"] != API_KEY:
                return respond(self, 401)
            platform.on_upload(self)
            return respond(self, 200)

        def do_GET(self):
            if self.headers["X-API-Key"] != API_KEY or self.path not in platform.files:
                return respond(self, 404)
            return respond(self, 200, platform.files[self.path])

    with ExitStack() as stack:
        platform.http = stack.enter_context(serving(Handler))
        server = stack.enter_context(serve(platform.on_connection, "127.0.0.1", 0, max_size=None, ping_interval=None))
        platform.websocket = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield platform
        finally:
            for container in platform.containers.values():
                container.process.kill()
                container.process.wait()
