"""Takes an edition to a folder, an MLflow run, or a service that Apprise knows. No message holds a secret."""

import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from ..errors import GradHealthError, redact
from ..tracking.server import Server
from . import formats
from .layout import page
from .report import Destination, Edition, Report

RUN_FOLDER = "gradhealth/reports"
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_NOTIFY_SECONDS = 120


def check(reports: Iterable[Report]) -> None:
    """Raise if a destination cannot work in this environment. Nothing is contacted."""
    problems = []
    for destination in (destination for report in reports for destination in report.destinations):
        try:
            address = _address(destination)
            if destination.kind == "notify":
                _service(address)
        except GradHealthError as error:
            problems.append(f"{destination.origin}: {error}")
    if problems:
        raise GradHealthError(" ".join(problems))


def deliver(edition: Edition, destination: Destination, server: Server) -> str:
    """Gives where it went. Raises `GradHealthError`, whatever went wrong."""
    address = _address(destination)
    try:
        if destination.kind == "folder":
            folder = Path(edition.report.folder) / Path(address).expanduser()
            return ", ".join(map(str, _write(edition, edition.report.formats, folder)))
        with tempfile.TemporaryDirectory(prefix="gradhealth-") as scratch:
            if destination.kind == "notify":
                _notify(edition, address, Path(scratch))
            else:
                server.check_reachable()
                for file in _write(edition, edition.report.formats, Path(scratch)):
                    server.upload(address, file, RUN_FOLDER)
        return destination.label
    except Exception as error:
        cause = _without_secrets(str(error), address) if destination.kind == "notify" else error
        raise GradHealthError(redact(cause) or type(error).__name__) from None


def _address(destination: Destination) -> str:
    def value(match: re.Match[str]) -> str:
        if not (found := os.environ.get(match[1], "").strip()):
            raise GradHealthError(f"the environment variable {match[1]} is not set.")
        before, after = match.string[: match.start()], match.string[match.end() :]
        is_password = "://" in before and before.endswith(":") and after.startswith("@")
        return quote(found, safe="") if is_password else found

    return _VARIABLE.sub(value, destination.address)


def _without_secrets(text: str, address: str) -> str:
    """A token may be any part of an address, and an error may quote it."""
    parts = set(re.split(r"[/:@?&=]", address.partition("://")[2]))
    for part in sorted(parts | set(map(unquote, parts)), key=len, reverse=True):
        if len(part) > 3:
            text = text.replace(part, "***")
    return text


def _write(edition: Edition, forms: Iterable[str], folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    files = []
    for form in forms:
        files.append(folder / formats.file_name(edition, form))
        partial = folder / f".{files[-1].name}.partial"  # whoever watches the folder sees whole files only
        try:
            partial.write_bytes(formats.render(edition, form).encode())
            partial.replace(files[-1])
        finally:
            partial.unlink(missing_ok=True)
    return files


def _service(address: str) -> Any:
    try:
        import apprise
    except ImportError:
        raise GradHealthError("notify needs Apprise: pip install 'mlflow-gradhealth[notify]'") from None
    # A `:name:` in a layer name is no emoji.
    asset = apprise.AppriseAsset(interpret_emojis=False)
    if (service := apprise.Apprise.instantiate(address, asset=asset)) is None:
        raise GradHealthError("Apprise does not accept this URL. Its forms include mailtos://, slack:// and jsons://.")
    return service


def _notify(edition: Edition, address: str, scratch: Path) -> None:
    service, shown = _service(address), page(edition)
    import apprise

    form = service.resolve_format().value
    bodies = {
        "html": lambda: formats.render(edition, "html"),
        "markdown": lambda: formats.markdown(shown, chat=True),
        "text": lambda: formats.text(shown),
    }
    attached = [other for other in edition.report.formats if other != form] if service.attachment_support else []
    files = [str(file) for file in _write(edition, attached, scratch)]
    title = f"{shown.title}: {shown.summary.rstrip('.')}" if form == "html" else shown.title
    sender = apprise.Apprise(service)
    result = sender.notify(bodies[form](), title, body_format=form, attach=files or None, timeout=_NOTIFY_SECONDS)
    if not result:
        said = " ".join(dict.fromkeys(entry.message for entry in result.logs()))
        raise GradHealthError(said or f"{service.service_name} did not take the message.")
