"""The SDK of relfeed: relevance feedback for any retrieval system."""

from relfeed._conversion import Id, SparseMatrix
from relfeed._grpc_transport import Tls
from relfeed.client import AsyncClient, Client
from relfeed.collection import AsyncCollection, Collection
from relfeed.errors import (
    AlreadyExists,
    DataLoss,
    DeadlineExceeded,
    FailedPrecondition,
    InvalidArgument,
    JudgeError,
    NotFound,
    RelfeedError,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
)
from relfeed.session import AsyncSession, Session
from relfeed.types import (
    Design,
    FeedbackEvent,
    Method,
    Questions,
    Ranking,
    RecallCheck,
    SessionInfo,
    SessionState,
    Step,
    VectorScores,
    WorstCase,
)

__all__ = [
    "AlreadyExists",
    "AsyncClient",
    "AsyncCollection",
    "AsyncSession",
    "Client",
    "Collection",
    "DataLoss",
    "DeadlineExceeded",
    "Design",
    "FailedPrecondition",
    "FeedbackEvent",
    "Id",
    "InvalidArgument",
    "JudgeError",
    "Method",
    "NotFound",
    "Questions",
    "Ranking",
    "RecallCheck",
    "RelfeedError",
    "ResourceExhausted",
    "Session",
    "SessionInfo",
    "SessionState",
    "SparseMatrix",
    "Step",
    "Tls",
    "Unauthenticated",
    "Unavailable",
    "VectorScores",
    "WorstCase",
]
