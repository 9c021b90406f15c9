"""What the use cases of one tenant work with."""

from dataclasses import dataclass

from relfeed_service.domain.limits import Limits
from relfeed_service.storage.cleanup import RecordCleaner
from relfeed_service.storage.collection_repository import CollectionRepository
from relfeed_service.storage.matrix_file_cache import MatrixFileCache
from relfeed_service.storage.model_cache import ModelCache
from relfeed_service.storage.record_cache import RecordCache
from relfeed_service.storage.segments import SegmentLoader
from relfeed_service.storage.session_repository import SessionRepository
from relfeed_service.storage.tenant_store import TenantStore


@dataclass(frozen=True)
class TenantContext:
    tenant: TenantStore
    sessions: SessionRepository
    collections: CollectionRepository
    # The worker's, shared by all tenants:
    limits: Limits
    loader: SegmentLoader
    files: MatrixFileCache
    record_cache: RecordCache
    model_cache: ModelCache
    cleaner: RecordCleaner
