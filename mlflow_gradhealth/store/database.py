"""Finds, connects to and migrates the side store."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from ..config import cache_dir, resource, server_key
from ..errors import GradHealthError, OptionError, redact
from .store import Store, writing

REVISION = "0001"
VERSION_TABLE = "gradhealth_alembic_version"
_BUSY_SECONDS = 30
_MIGRATION_LOCK = 0x6772616468656C74

_preferred: str | None = None
_stores: dict[tuple[int, str], Store] = {}
_migrating = threading.Lock()  # Alembic keeps its context in a module


def prefer(store_uri: str | None) -> None:
    """Let this process read from the store that it gave to `autolog()`."""
    global _preferred
    _preferred = store_uri


def store_url(tracking_uri: str, store_uri: str | None = None) -> sa.URL:
    if uri := store_uri or _preferred or os.environ.get("MLFLOW_GRADHEALTH_STORE_URI"):
        return parse(uri)
    if tracking_uri.startswith("sqlite:///") and (database := sa.make_url(tracking_uri).database) != ":memory:":
        path = Path(database or "").absolute().with_name("gradhealth.db")
    else:
        path = cache_dir() / f"{server_key(tracking_uri)}.db"
    return sa.URL.create("sqlite", database=str(path))


def parse(uri: str) -> sa.URL:
    try:
        url = sa.make_url(uri)
    except (sa.exc.ArgumentError, ValueError):
        raise OptionError(
            "store_uri is not a database URI. Use sqlite:///PATH or postgresql://HOST/DATABASE."
        ) from None
    backend = url.drivername.partition("+")[0]
    if backend == "sqlite" and url.database not in (None, "", ":memory:"):
        return url.set(database=os.path.abspath(url.database or ""))
    if backend in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg")
    raise OptionError(f"store_uri must name an SQLite file or a PostgreSQL database, not {redact(uri)}.")


def open_store(tracking_uri: str, store_uri: str | None = None) -> Store:
    """The store for this tracking server, created or upgraded if need be."""
    url = store_url(tracking_uri, store_uri)
    key = (os.getpid(), url.render_as_string(hide_password=False))
    on_disk = url.get_backend_name() == "sqlite"
    if key in _stores and on_disk and not os.path.exists(url.database or ""):
        _stores.pop(key).engine.dispose()
    if key not in _stores:
        with explained(url):
            engine = _sqlite(url) if on_disk else _postgresql(url)
            upgrade(engine)
        _stores[key] = Store(engine)
    return _stores[key]


@contextmanager
def explained(url: sa.URL) -> Iterator[None]:
    try:
        yield
    except (sa.exc.SQLAlchemyError, sqlite3.Error, OSError) as error:
        cause = redact(getattr(error, "orig", None) or error)
        raise GradHealthError(f"The side store {redact(url)} cannot be used: {cause}") from None


def _sqlite(url: sa.URL) -> sa.Engine:
    Path(url.database or "").parent.mkdir(parents=True, exist_ok=True)
    engine = sa.create_engine(url, connect_args={"timeout": _BUSY_SECONDS}, poolclass=sa.NullPool)

    @sa.event.listens_for(engine, "connect")
    def prepare(connection: Any, _: Any) -> None:
        connection.isolation_level = None  # `writing` begins transactions itself
        if not connection.execute("PRAGMA page_count").fetchone()[0]:  # a database shared with MLflow keeps its mode
            _switch_to_wal(connection)
        if connection.execute("PRAGMA journal_mode").fetchone()[0] == "wal":
            connection.execute("PRAGMA synchronous = NORMAL")

    return engine


def _switch_to_wal(connection: Any) -> None:
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:  # this pragma does not wait for other processes by itself
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _postgresql(url: sa.URL) -> sa.Engine:
    try:
        return sa.create_engine(url, pool_pre_ping=True, connect_args={"connect_timeout": 10})
    except ImportError:
        raise GradHealthError("A PostgreSQL store needs psycopg: install the `postgresql` extra.") from None


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}"))


def upgrade(engine: sa.Engine) -> None:
    with engine.connect() as connection:
        found = _revision(connection)
    if found == REVISION:
        return
    if found is not None and not (found.isdigit() and found < REVISION):
        raise GradHealthError(
            f"The side store {redact(engine.url)} has schema {found}, and this version knows up to {REVISION}. "
            "Upgrade mlflow-gradhealth, or set MLFLOW_GRADHEALTH_STORE_URI to another store."
        )
    from alembic import command, config  # slow to import, and rarely needed

    with _migrating, writing(engine) as connection:
        if engine.dialect.name == "postgresql":
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        settings = config.Config(attributes={"connection": connection, "version_table": VERSION_TABLE})
        settings.set_main_option("script_location", str(resource("migrations")).replace("%", "%%"))
        command.upgrade(settings, "head")
