"""Stand-ins for Docker and Podman, which answer on sockets in a temporary folder."""

import json
import tempfile
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

import docker
import pytest

from gpu_matrix.environments.backends import podman
from gpu_matrix.environments.backends.container_spec import ContainerSpec

SPEC = ContainerSpec("image", ["python"], "7:7", {}, {"/in": Path("/a")})
USERS, SYSTEMS, DOCKERS = "podman/podman.sock", "system.sock", "docker.sock"


class FakeEngine(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.server.refusals:
            return self.answer(500, {"message": self.server.refusals.pop()})
        return self.answer(200, self.server.facts)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.event:
            return self.answer(200, self.server.event)
        if self.path.endswith("/create"):
            self.server.created.append((self.path, json.loads(body)))
        elif self.server.refusals:
            return self.answer(500, {"message": self.server.refusals.pop()})
        return self.answer(201, {"Id": "container"})

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()
        content = json.dumps(body).encode()
        self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(content), content))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def serve(monkeypatch):
    """Starts an engine on one of the standard sockets, all of which lie in a new folder."""
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        (folder / "podman").mkdir()
        monkeypatch.delenv("DOCKER_HOST", raising=False)
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
        monkeypatch.setattr(podman, "ROOTFUL_SOCKET", folder / SYSTEMS)
        monkeypatch.setattr(
            docker, "from_env", lambda **_: docker.DockerClient(f"unix://{folder / DOCKERS}")
        )

        def serve(socket, name="Podman Engine", version="5.8.2", rootless=False, controllers=()):
            server = ThreadingUnixStreamServer(str(folder / socket), FakeEngine)
            server.created, server.refusals, server.event = [], [], None
            server.facts = {
                "ApiVersion": "1.41",
                "Components": [{"Name": name}],
                "ServerVersion": version,
                "Rootless": rootless,
                "SecurityOptions": ["name=rootless"] if rootless else [],
                "MemoryLimit": True,
                "host": {"cgroupControllers": controllers},
            }
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            cleanup.enter_context(server)
            cleanup.callback(server.shutdown)
            return server

        yield serve
