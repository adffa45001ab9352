"""Reads YAML without guessing types, so that a run id of digits stays text and `1e-3` can be a number."""

import datetime
import re
from pathlib import Path
from typing import Any

import yaml

from ..errors import GradHealthError
from ..maintenance.times import moment
from ..store.readonly import Value

_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?", re.I)
_MERGE, _NULL = "tag:yaml.org,2002:merge", "tag:yaml.org,2002:null"


class Bare(str):
    """A value that was written without quotes."""


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag in (_MERGE, _NULL)]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for position, (key, _) in enumerate(node.value):
            if key.value in keys[:position] and key.tag != _MERGE:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _text(loader: _Loader, node: Any) -> str:
    return (str if node.style else Bare)(loader.construct_scalar(node))


_Loader.add_constructor("tag:yaml.org,2002:str", _text)


def read(path: Path) -> Any:
    try:
        return yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise GradHealthError(f"{path} cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        # Not the library's own text, which quotes the line: that may hold a password.
        said, mark = f"{error.context} {error.problem}", error.problem_mark
        hint = " Put quotes around a value that starts with * or @." if re.search("alias|'@'", said) else ""
        hint = " Indent with spaces." if "'\\t'" in said else hint
        raise GradHealthError(f"{path}, line {mark.line + 1 if mark else 1}: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise GradHealthError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.") from None


def typed(text: str, zone: datetime.tzinfo) -> Value:
    """A parameter's value. A date becomes seconds since 1970, as the views' times are."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-+]?\d+", text):  # with leading zeros, or this long, it is an id
        return int(text) if re.fullmatch(r"[-+]?(0|[1-9]\d{0,17})", text) else str(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return moment(text, zone) if re.fullmatch(r"\d{4}-\d\d-\d\d([T ]\d\d:\S+)?", text) else str(text)
