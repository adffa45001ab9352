"""Turns the YAML file into reports, or says all that is wrong with it."""

import datetime
import hashlib
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ..errors import GradHealthError
from ..store.readonly import Value, parameter_names
from . import document
from .cron import Cron, time_zone
from .report import EXTENSIONS, WINDOW, Destination, Report, builtins

DEFAULT_FILE = "gradhealth-reports.yaml"
_SOURCES = ("builtin", "sql", "sql_file")
KEYS = ["name", "title", *_SOURCES, "parameters", "schedule", "timezone", "formats", "destinations"]
KEYS += ["send_when_empty", "max_rows", "timeout_seconds"]
_KINDS = ("folder", "mlflow_run", "notify")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def load(path: Path) -> dict[str, Report]:
    content = document.read(path)
    if not isinstance(content, dict) or "reports" not in content:
        raise GradHealthError(f"{path}: reports: this key is missing. The file holds `reports:` and a list of them.")
    problems = [f"{path}: {key}: this is no key here; only `reports` is." for key in content if key != "reports"]
    entries = content["reports"] or []
    if not isinstance(entries, list):
        raise GradHealthError(f"{path}: reports: give a list, each of whose items starts with `- name:`.")
    reports: dict[str, Report] = {}
    for position, given in enumerate(entries):
        if not isinstance(given, dict):
            problems.append(f"{path}: reports[{position}]: give a report's keys, starting with `- name:`.")
            continue
        entry = _Entry(path, position, given)
        report = entry.report()
        if report.name and report.name.lower() in map(str.lower, reports):  # their files would have one name
            entry.problem("name", "another report has this name.")
        reports[report.name] = report
        problems += entry.problems
    if problems:
        raise GradHealthError(" ".join(" ".join(problems).split()))
    return reports


def one_of(value: str, known: Collection[str], what: str) -> str:
    """Raises ValueError with the likeliest correction."""
    if value in known:
        return value
    close = get_close_matches(value.lower(), known, 1)
    hint = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(known)}." if known else "There is none."
    raise ValueError(f"{value!r} is no {what}. {hint}")


def parameter(report: Report, name: str, value: Any) -> Value:
    """Raises ValueError with the cause."""
    if name in WINDOW:
        raise ValueError("this one is set by the schedule, or by --since.")
    one_of(name, sorted(parameter_names(report.sql).difference(WINDOW)), "parameter of this query")
    if isinstance(value, document.Bare) and not report.builtin:  # those of the built-ins are all names
        return document.typed(value, report.zone)
    return None if value is None else _text(value, empty=True)


class _Entry:
    def __init__(self, path: Path, position: int, given: Mapping[Any, Any]) -> None:
        self.problems: list[str] = []
        self._path, self._given = path, given
        self._place = f"{path}: reports[{given['name'] if isinstance(given.get('name'), str) else position}]"

    def problem(self, key: str, cause: object) -> None:
        self.problems.append(f"{self._place}.{key}: {cause}")

    def report(self) -> Report:
        for key in self._given:
            self._checked(key, one_of, str(key), KEYS, "key of a report")
        if self._given.get("name") is None:
            self.problem("name", "this key is missing.")
        zone = self._get("timezone", lambda value: time_zone(_text(value))) or datetime.UTC
        settings = {
            "title": self._get("title", lambda value: " ".join(_text(value).split())),
            "schedule": self._get("schedule", lambda value: Cron.parse(_text(value), zone)),
            "formats": self._get("formats", _formats),
            "destinations": self._destinations(),
            "send_when_empty": self._get("send_when_empty", _flag),
            "max_rows": self._get("max_rows", lambda value: _positive(value, int)),
            "timeout_seconds": self._get("timeout_seconds", lambda value: _positive(value, float)),
        }
        if settings["schedule"] and not self._given.get("destinations"):
            self.problem("destinations", "a report with a schedule needs at least one.")
        report = replace(self._source(self._get("name", _name) or ""), zone=zone, folder=str(self._path.parent))
        report = replace(report, **{name: value for name, value in settings.items() if value is not None})
        return replace(report, parameters=self._parameters(report)) if report.sql else report

    def _get(self, key: str, convert: Callable[[Any], Any]) -> Any:
        return None if self._given.get(key) is None else self._checked(key, convert, self._given[key])

    def _checked(self, key: str, convert: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return convert(*arguments)
        except ValueError as error:
            self.problem(key, error)
            return None

    def _source(self, name: str) -> Report:
        known, chosen = builtins(), [key for key in _SOURCES if self._given.get(key) is not None]
        if not chosen and name in known:
            return known[name]
        if len(chosen) != 1:
            self.problem(chosen[-1] if chosen else "sql", "give exactly one of builtin, sql and sql_file.")
        elif builtin := self._get("builtin", lambda value: one_of(_text(value).lower(), known, "built-in report")):
            return replace(known[builtin], name=name)
        return Report(name, name, self._get("sql", _text) or self._get("sql_file", self._read_sql) or "")

    def _read_sql(self, value: Any) -> str:
        path = self._path.parent / Path(_text(value)).expanduser()
        try:
            return _text(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise ValueError(f"{path} cannot be read: {error.strerror}.") from None
        except UnicodeError:
            raise ValueError(f"{path} is not text in UTF-8.") from None

    def _parameters(self, report: Report) -> dict[str, Value]:
        given, values = self._given.get("parameters") or {}, dict(report.parameters)
        if not isinstance(given, dict):
            self.problem("parameters", "give names and values, as in {experiment: digits}.")
            return values
        for name, value in given.items():
            values[str(name)] = self._checked(f"parameters.{name}", parameter, report, str(name), value)
        for name in sorted(parameter_names(report.sql).difference(values, WINDOW)):
            self.problem(f"parameters.{name}", f"the query uses :{name}, and it has no value.")
        return values

    def _destinations(self) -> list[Destination]:
        found: dict[str, Destination] = {}
        for position, given in enumerate(_listed(self._given.get("destinations") or [])):
            key = f"destinations[{position}]"
            if destination := self._checked(key, _destination, given, position, f"{self._place}.{key}"):
                found.setdefault(destination.key, destination)
        return list(found.values())


def _destination(given: Any, position: int, origin: str) -> Destination:
    if not isinstance(given, dict) or len(given) != 1 or next(iter(given)) not in _KINDS:
        raise ValueError("give one of `- folder: PATH`, `- mlflow_run: RUN_ID` and `- notify: URL`.")
    ((kind, value),) = given.items()
    address = label = _text(value)
    if kind == "notify" and not re.fullmatch(r"\$\{\w+\}", address):  # any part of a URL may be the secret
        scheme = re.match(r"\w+://", address)
        label = f"{scheme[0] if scheme else ''}... (destination {position + 1})"
    key = hashlib.sha256(f"{kind} {address}".encode()).hexdigest()[:16]
    return Destination(str(kind), address, key, f"{kind} {label}", origin)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: Any, empty: bool = False) -> str:
    if not isinstance(value, str):
        raise ValueError("give one value, not a list or keys." if value else "this has no value.")
    if empty:
        return str(value)
    if not value.strip():
        raise ValueError("this is empty.")
    return value.strip()


def _name(value: Any) -> str:
    if not re.fullmatch(r"\w[\w .-]{0,99}", name := _text(value)):
        raise ValueError("it names files, so use up to 100 letters, digits, spaces, dots, hyphens and underscores.")
    return name


def _flag(value: Any) -> bool:
    if (text := _text(value).lower()) not in _FLAGS:
        raise ValueError(f"give true or false, not {value!r}.")
    return _FLAGS[text]


def _positive(value: Any, kind: type) -> Any:
    try:
        number = kind(_text(value))
    except ValueError:
        number = math.nan
    if not 0 < number <= 1_000_000:
        raise ValueError(f"give a {'whole ' * (kind is int)}number above 0 and up to 1000000, not {value!r}.")
    return number


def _formats(value: Any) -> list[str]:
    names = [name for item in _listed(value) for name in _text(item).lower().replace(",", " ").split()]
    if not names:
        raise ValueError("give at least one.")
    return list(dict.fromkeys(one_of("markdown" if name == "md" else name, EXTENSIONS, "format") for name in names))
