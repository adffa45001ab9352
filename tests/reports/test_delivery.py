"""Each kind of destination, against real servers on loopback."""

import base64
import json
import sys
from pathlib import Path

import mlflow
import pytest

from mlflow_gradhealth.reports import delivery
from tests.reports.support import HOSTILE, configure, mailbox, webhook
from tests.servers import free_port
from tests.store.support import everything, make_run
from tests.support import gradhealth

pytestmark = [
    pytest.mark.usefixtures("store"),
    pytest.mark.filterwarnings("ignore:Requiring AUTH", "ignore:Session.login_data"),
]


def send(*destinations, **keys):
    configure({"name": "digest", "destinations": list(destinations)} | keys)
    return gradhealth("report", "run", "digest")


def test_a_folder_and_a_run_get_every_format():
    make_run(HOSTILE, nan_at=15)
    shelf = make_run("reports", steps=0)
    result = send({"folder": "out/daily"}, {"mlflow_run": shelf}, formats=["html", "markdown", "csv", "json"])
    assert result.exit_code == 0, result.output
    uploaded = Path(mlflow.artifacts.download_artifacts(run_id=shelf, artifact_path="gradhealth/reports"))
    files = {file.name: file.read_bytes() for file in Path("out/daily").iterdir()}
    assert files == {file.name: file.read_bytes() for file in uploaded.iterdir()}
    by_kind = {name.rpartition(".")[2]: content for name, content in files.items()}
    assert sorted(by_kind) == ["csv", "html", "json", "md"] and json.loads(by_kind["json"])[0]["run_name"] == HOSTILE


def test_mail_has_the_page_as_its_body_and_the_rest_attached(monkeypatch):
    run_id = make_run("<b>Größe</b>", nan_at=15)
    with mailbox(password := "p@ss/w:rd#1?") as box:
        url = f"mailto://me:${{SMTP_PASSWORD}}@127.0.0.1:{box.port}?from=me@example.invalid&to=lead@example.invalid"
        monkeypatch.setenv("SMTP_PASSWORD", "wrong-password")
        refused = send({"notify": url}, formats=["html", "csv"])
        assert refused.exit_code == 2 and "wrong-password" not in refused.output and not box.mails
        monkeypatch.setenv("SMTP_PASSWORD", password)
        result = send({"notify": url}, formats=["html", "csv"])
    assert result.exit_code == 0 and password not in result.output
    (mail,) = box.mails
    body = mail.get_body(("html",)).get_content()
    assert mail["To"] == "lead@example.invalid" and mail["Subject"].startswith("Unhealthy runs: 1 row")
    assert "&lt;b&gt;Größe&lt;/b&gt;" in body and f'/runs/{run_id}"' in body
    (attachment,) = mail.iter_attachments()
    assert attachment.get_filename().endswith(".csv") and run_id.encode() in attachment.get_payload(decode=True)


def test_a_webhook_gets_text_and_the_rows(monkeypatch):
    make_run("broken", nan_at=15)
    with webhook() as hook:
        monkeypatch.setenv("HOOK", hook.url)
        result = send({"notify": "${HOOK}"}, formats=["json"])
    (post,) = hook.posts
    assert result.stdout == "digest: sent 1 row to notify ${HOOK}\n"
    assert post["title"] == "Unhealthy runs" and "broken  critical" in post["message"]
    assert json.loads(base64.b64decode(post["attachments"][0]["base64"]))[0]["rule"] == "non-finite"


def test_slack_gets_links_and_no_mention(monkeypatch):
    run_id = make_run("<!channel> a_b", nan_at=15)
    url = "slack://T0000/B0000/XXXX"
    with webhook() as hook:
        monkeypatch.setattr(type(delivery._service(url)), "webhook_url", f"http://{hook.address}")
        assert hook.address in delivery._service(url).webhook_url
        assert send({"notify": url}).exit_code == 0
    (post,) = hook.posts
    text = post["attachments"][0]["text"]
    assert f"/runs/{run_id}|&lt;!channel&gt; a_b>" in text and "<!channel>" not in text and "non-finite" in text


def test_no_error_holds_a_secret(caplog):
    make_run("broken", nan_at=15)
    with webhook() as hook:
        hook.status = 500
        closed = f"json://me:s3cret-word@127.0.0.1:{free_port()}/s3cret-token"
        result = send({"notify": hook.url}, {"notify": closed}, {"mlflow_run": "nope"})
    listed = gradhealth("report", "list").output
    assert result.exit_code == 2 and result.stderr.count("not sent") == 3
    assert "500" in listed and "no run 'nope'" in listed
    assert "s3cret" not in result.output + listed + caplog.text
    assert "s3cret" not in repr(everything())


def test_an_empty_report_is_sent_only_on_request():
    assert "no rows, so nothing was sent" in send({"folder": "out"}).stdout and not Path("out").exists()
    send({"folder": "out"}, send_when_empty=True)
    assert "Nothing to report" in next(Path("out").iterdir()).read_text()


def test_without_apprise_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    result = send({"notify": "json://127.0.0.1"})
    assert result.exit_code == 2 and "mlflow-gradhealth[notify]" in result.stderr
