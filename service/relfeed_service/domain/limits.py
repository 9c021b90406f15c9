"""The operator's limits on sizes and idle times."""

from dataclasses import dataclass

from relfeed_service.domain.errors import ErrorReason, ServiceError

SECONDS_PER_DAY = 86_400.0


@dataclass(frozen=True)
class Limits:
    max_dimensions: int = 8192
    max_items: int = 1_000_000
    max_bytes: int = 4 << 30
    max_nonzeros: int = 100_000_000
    max_labels: int = 100_000
    max_questions: int = 1000
    max_queries: int = 256
    max_id_bytes: int = 1024
    max_log_bytes: int = 64 << 20
    tenant_quota: int | None = None
    idle_timeout: float | None = None

    def check_dimensions(self, count: int, field: str) -> None:
        check_limit(count, f"dimensions in {field}", self.max_dimensions, "--max-dimensions")

    def check_item_count(self, count: int) -> None:
        check_limit(count, "items", self.max_items, "--max-items")

    def check_item_bytes(self, count: int) -> None:
        check_limit(count, "bytes of vectors and ids", self.max_bytes, "--max-bytes")

    def check_nonzero_count(self, count: int) -> None:
        check_limit(count, "non-zeros in sparse vectors", self.max_nonzeros, "--max-nonzeros")

    def check_label_count(self, count: int) -> None:
        check_limit(count, "labels in one session", self.max_labels, "--max-labels")

    def check_question_count(self, count: int) -> None:
        check_limit(count, "questions in one call", self.max_questions, "--max-questions")

    def check_query_count(self, count: int) -> None:
        check_limit(count, "query vectors", self.max_queries, "--max-queries")

    def check_id_bytes(self, count: int, formatted_id: str) -> None:
        check_limit(count, f"bytes in the id {formatted_id}", self.max_id_bytes, "--max-id-bytes")

    def check_log_bytes(self, count: int) -> None:
        check_limit(count, "bytes of history", self.max_log_bytes, "--max-log-bytes")

    def resolve_idle_timeout(self, requested_timeout: float | None, has_feedback: bool) -> float | None:
        """Return a session's idle timeout in seconds, or None if it never expires.

        It is the smaller of `self.idle_timeout` and `requested_timeout`, which defaults to one day until
        the session has feedback.
        """
        session_timeout = requested_timeout or (None if has_feedback else SECONDS_PER_DAY)
        return min(filter(None, (session_timeout, self.idle_timeout)), default=None)


def check_limit(count: int, unit: str, limit: int, flag: str = "") -> None:
    if count > limit:
        message = f"{count:,} {unit}, but the limit is {limit:,}"
        raise ServiceError(ErrorReason.LIMIT_EXCEEDED, f"{message} ({flag})" if flag else message)
