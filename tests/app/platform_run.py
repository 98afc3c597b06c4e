"""The tool as the platform runs it: in the SDK's runner, in memory or over HTTP."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from email.parser import BytesParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from us130_app.tool.app import ReadmissionTool
from us130_app.tool.serving import register_tool_aggregators
from us130_app.tool.workarounds import PlatformRunner

# isort: split
from pyfedappwrap.engine.federated import FLNetLocalParticipantConfigDTO, FLNetLocalTestConfigDTO
from pyfedappwrap.engine.tests.federated.controller import FLNetInMemoryController


def participant(name, folder, file, settings, coordinator="a"):
    return FLNetLocalParticipantConfigDTO(
        participant_id=name,
        role="AGGREGATOR" if name == coordinator else "CLIENT",
        base_dir=Path(folder) / name,
        hyper_params=settings,
        input_file_paths={"data": str(file)} if file else {},
    )


def runner_for(participants, extra=None, ws_client=None, **config):
    """Waits far longer than a test may take, so that a hang cannot pass for a prompt failure."""
    patience = {"timeout": 600, "poll_interval": 0.01, "max_polls": 10**9}
    runner = PlatformRunner(
        FLNetLocalTestConfigDTO(participants=participants, **patience, **config), ws_client=ws_client
    )
    register_tool_aggregators(runner, extra or {})
    return runner


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


def respond(request, status, content=b"", **headers):
    request.send_response_only(status)
    for name, value in (headers | {"Content-Length": len(content)}).items():
        request.send_header(name, str(value))
    request.end_headers()
    request.wfile.write(content)


def _body(request):
    return request.rfile.read(int(request.headers["Content-Length"]))


def form_parts(request):
    header = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n"
    return BytesParser().parsebytes(header.encode() + _body(request)).get_payload()


@contextmanager
def serving(handler):
    """An HTTP server on loopback. Yields its URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Controller:
    """The SDK's in-memory controller behind HTTP, as strict as the real one."""

    def open_run(self, ids):
        """The first id is the coordinator's."""
        members = [participant(name, "", None, {}, ids[0]) for name in ids]
        self._controller = FLNetInMemoryController(FLNetLocalTestConfigDTO(participants=members))
        self._sent, self.complaints = set(), []

    def answer(self, request):
        try:
            response = self._forward(request)
        except ValueError as error:
            self.complaints.append(str(error))
            return respond(request, 400)
        content = json.dumps(response.json(), default=str).encode() if response.content else b""
        return respond(request, response.status_code, content)

    def _forward(self, request):
        if "send-data" not in request.path:
            asked = json.loads(_body(request))
            return self._controller.build_session(asked["appKey"]).post(request.path, json=asked)
        metadata, data = (part.get_payload(decode=True) for part in form_parts(request))
        json.loads(data, parse_constant=_refuse)
        about = json.loads(metadata)
        key = about["appKey"], about["communicationId"]
        if key in self._sent or max(len(str(value).encode()) for value in about.values()) > 255:
            raise ValueError(f"{key} is used twice, or a name is too long")
        self._sent.add(key)
        files = {"metadata": (None, metadata), "data": (None, data)}
        return self._controller.build_session(key[0]).post(request.path, files=files)


def over_http(folder, files, settings, extra=None):
    """Each clinic has a runner of its own, and the first coordinates. Returns their errors, and their apps."""
    controller, (coordinator, *clients) = Controller(), files
    controller.open_run(list(files))
    apps = {name: ReadmissionTool(extra) for name in files}

    def run(name):
        runner = runner_for(
            [participant(name, folder, files[name], settings, coordinator)],
            extra,
            use_external_controller=True,
            controller_url=url,
            simulate_participants_locally=False,
            aggregator_id_override=coordinator,
            client_ids_override=clients,
        )
        return runner.run({name: apps[name]})[name].error

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            controller.answer(self)

    with serving(Handler) as url, ThreadPoolExecutor(len(files)) as pool:
        errors = dict(zip(files, pool.map(run, files), strict=True))
    assert not controller.complaints
    return errors, apps
