"""Builds the services over the store that the settings name."""

from relfeed_service.rpc.servicer import FeedbackServicer
from relfeed_service.server.config import ServerSettings, StartupError
from relfeed_service.server.storage import open_stores
from relfeed_service.services.runtime import ServiceRuntime


def open_runtime(settings: ServerSettings, is_durable: bool = True) -> ServiceRuntime:
    store, cache_store, matrix_directory, _ = open_stores(settings, is_durable)
    try:
        return ServiceRuntime(
            store,
            cache_store,
            matrix_directory,
            settings.limits,
            settings.cache_size,
            settings.cache_dir_size,
        )
    except OSError as error:
        for opened_store in {store, cache_store}:
            opened_store.close()
        raise StartupError(
            f"can't use {error.filename}: {error.strerror}. Choose another --cache-dir"
        ) from None


def create_servicer(runtime: ServiceRuntime, tenant: str) -> FeedbackServicer:
    return FeedbackServicer(runtime.get_services(tenant))
