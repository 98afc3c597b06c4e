"""The tool as the platform runs it: in the SDK's runner, and across processes over HTTP."""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager
from email.parser import BytesParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from us130_app.tool.app import ReadmissionTool
from us130_app.tool.serving import register_tool_aggregators

# isort: split
from pyfedappwrap.engine.federated import FLNetLocalParticipantConfigDTO, FLNetLocalTestConfigDTO
from pyfedappwrap.engine.tests.federated.controller import FLNetInMemoryController
from pyfedappwrap.engine.tests.federated.runner import LocalFederatedRunner


def participant(name, folder, file, settings):
    return FLNetLocalParticipantConfigDTO(
        participant_id=name,
        role="AGGREGATOR" if name == "a" else "CLIENT",
        base_dir=Path(folder) / name,
        hyper_params=settings,
        input_file_paths={"data": str(file)},
    )


def runner_for(participants, extra=None, ws_client=None, **config):
    """Waits far longer than a test may take, so that a hang cannot pass for a prompt failure."""
    patience = {"timeout": 600, "poll_interval": 0.01, "max_polls": 10**9}
    runner = LocalFederatedRunner(
        FLNetLocalTestConfigDTO(participants=participants, **patience, **config), ws_client=ws_client
    )
    register_tool_aggregators(runner, extra or {})
    return runner


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


@contextmanager
def controller_server(participants):
    """The SDK's in-memory controller on loopback, as strict as the real one. Yields its URL and its complaints."""
    controller = FLNetInMemoryController(FLNetLocalTestConfigDTO(participants=participants))
    sent, complaints = set(), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            try:
                response = self.forward(body)
                status, content = (
                    response.status_code,
                    json.dumps(response.json(), default=str).encode() * bool(response.content),
                )
            except ValueError as error:
                complaints.append(str(error))
                status, content = 400, b""
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def forward(self, body):
            if "send-data" not in self.path:
                request = json.loads(body)
                return controller.build_session(request["appKey"]).post(self.path, json=request)
            form = BytesParser().parsebytes(f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + body)
            metadata, data = (part.get_payload(decode=True) for part in form.get_payload())
            json.loads(data, parse_constant=_refuse)
            about = json.loads(metadata)
            key = about["appKey"], about["communicationId"]
            if key in sent or max(len(str(value).encode()) for value in about.values()) > 255:
                raise ValueError(f"{key} is used twice, or a name is too long")
            sent.add(key)
            return controller.build_session(key[0]).post(
                self.path, files={"metadata": (None, metadata), "data": (None, data)}
            )

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", complaints
        finally:
            server.shutdown()


def across_processes(tool, folder, files, settings):
    """Runs each clinic in a process of its own. Returns by clinic its error, or None."""
    with controller_server([participant(name, folder, file, settings) for name, file in files.items()]) as (
        url,
        complaints,
    ):
        jobs = {
            name: json.dumps([name, str(folder), str(file), settings, url, list(files)[1:]])
            for name, file in files.items()
        }
        processes = {
            name: subprocess.Popen([sys.executable, __file__, job], cwd=tool, stdout=subprocess.PIPE)
            for name, job in jobs.items()
        }
        try:
            errors = {
                name: json.loads(process.communicate(timeout=120)[0].splitlines()[-1])
                for name, process in processes.items()
            }
        finally:
            for process in processes.values():
                process.kill()
    assert not complaints
    return errors


if __name__ == "__main__":
    from pyfedappwrap.engine.config.system_config import system_settings

    name, folder, file, settings, url, clients = json.loads(sys.argv[1])
    system_settings.model_dir = f"{folder}/{name}/model"
    runner = runner_for(
        [participant(name, folder, file, settings)],
        use_external_controller=True,
        controller_url=url,
        simulate_participants_locally=False,
        aggregator_id_override="a",
        client_ids_override=clients,
    )
    print(json.dumps(runner.run({name: ReadmissionTool()})[name].error))
