"""Opens the store that the settings name."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import platformdirs

from relfeed_service.domain.errors import ServiceError
from relfeed_service.server.config import ServerSettings, StartupError, read_secret
from relfeed_service.storage.sqlite import SqliteCacheStore, SqliteStore
from relfeed_service.storage.sqlite_database import CACHE_FILE_NAME, DATABASE_FILE_NAME
from relfeed_service.storage.store import Store


class Stores(NamedTuple):
    store: Store
    cache_store: Store  # the same object on Redis
    matrix_directory: Path
    description: str


def open_stores(settings: ServerSettings, is_durable: bool = True) -> Stores:
    """Raise `StartupError` if the store is unusable. Without `is_durable`, SQLite doesn't sync its writes."""
    if settings.redis_url and settings.data_dir:
        raise StartupError("choose one store: --data-dir or --redis-url")
    try:
        if settings.redis_url:
            return _open_redis(settings, settings.redis_url)
        return _open_sqlite(settings, is_durable)
    except OSError as error:
        raise StartupError(
            f"can't use {error.filename}: {error.strerror}. Choose another --data-dir or --cache-dir"
        ) from None
    except ServiceError as error:
        raise StartupError(str(error)) from None


def resolve_data_directory(data_directory: Path | None) -> Path:
    return (data_directory or platformdirs.user_data_path("relfeed")).expanduser().absolute()


def _open_sqlite(settings: ServerSettings, is_durable: bool) -> Stores:
    directory = resolve_data_directory(settings.data_dir)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        store = stack.enter_context(closing(SqliteStore(directory / DATABASE_FILE_NAME, is_durable)))
        cache_store = SqliteCacheStore(directory / CACHE_FILE_NAME)  # its writes never block feedback
        stack.pop_all()
    return Stores(store, cache_store, settings.cache_dir or directory / "matrices", f"SQLite in {directory}")


def _open_redis(settings: ServerSettings, url: str) -> Stores:
    from relfeed_service.storage.redis import open_redis  # slow to import
    from relfeed_service.storage.redis_durability import RedisSetupError

    password = settings.redis_password
    if settings.redis_password_file:
        password = read_secret(settings.redis_password_file, "--redis-password-file").strip()
    try:
        store = open_redis(
            url,
            password,
            disposable=settings.disposable_sessions,
            assume_durable=settings.redis_assume_durable,
            min_replicas=settings.redis_min_replicas,
        )
    except RedisSetupError as error:
        raise StartupError(str(error)) from None
    matrix_directory = settings.cache_dir or platformdirs.user_cache_path("relfeed") / "matrices"
    description = "Redis, as a plain cache" if settings.disposable_sessions else "Redis"
    return Stores(store, store, matrix_directory, description)
