"""A reports file, and servers on loopback that keep what they are sent."""

import contextlib
import email
import email.policy
import http.server
import json
import threading
from pathlib import Path
from types import SimpleNamespace

import yaml
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from mlflow_gradhealth.reports import configuration
from tests.servers import free_port

HOSTILE = "=1+1 <b>*x*</b> [a](http://127.0.0.1/) | <!channel> @here `c` _d_ \\ &amp; '\"; --"


def configure(*reports):
    path = Path(configuration.DEFAULT_FILE)
    path.write_text(yaml.safe_dump({"reports": list(reports)}))
    return list(configuration.load(path).values())


def sent(folder="out"):
    """The rows of each JSON file there, oldest first."""
    return [json.loads(file.read_text()) for file in sorted(Path(folder).glob("*.json"))]


@contextlib.contextmanager
def webhook():
    """Set `status` to have it fail, and `before` to have it do something before it answers."""
    hook = SimpleNamespace(posts=[], status=200, before=lambda: None)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            hook.before()
            if hook.status == 200:
                hook.posts.append(body)
            self.send_response(hook.status)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"ok")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hook.address = f"127.0.0.1:{server.server_port}"
        hook.url = f"json://{hook.address}/s3cret-token?rto=100"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hook
        finally:
            server.shutdown()


@contextlib.contextmanager
def mailbox(password):
    class Handler:
        async def handle_DATA(self, server, session, envelope):
            box.mails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            return "250 OK"

    def authenticate(server, session, envelope, mechanism, given):
        return AuthResult(success=given.password == password.encode(), handled=False)

    box = SimpleNamespace(mails=[], port=free_port())
    login = {"authenticator": authenticate, "auth_required": True, "auth_require_tls": False}
    controller = Controller(Handler(), "127.0.0.1", box.port, server_hostname="localhost", ready_timeout=60, **login)
    controller.start()
    try:
        yield box
    finally:
        controller.stop()
