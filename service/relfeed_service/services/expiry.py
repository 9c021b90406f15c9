"""Applies a changed --idle-timeout to the sessions that no call has touched since."""

from relfeed_service.domain.errors import ErrorReason, ServiceError
from relfeed_service.services.context import TenantContext
from relfeed_service.storage.record_log import LogState, append_entry, prepare_entry, read_entries
from relfeed_service.storage.serialization import StoredValue


def apply_idle_timeout(context: TenantContext) -> None:
    """If the tenant's sessions were stored under another timeout, restart their idle time under this one.

    The policy record holds the timeout that was last applied. It doesn't exist while there is none.
    A missing record doesn't show that no session has an outdated expiry: format 1 had no such record, and a
    worker may die before it writes one. So without a timeout, every worker checks every session once.
    """
    tenant, timeout = context.tenant, context.limits.idle_timeout
    policy = read_entries(tenant, LogState(tenant.policy_key))
    if policy and policy.entries[-1].fields["idle_timeout"] == timeout:
        return
    is_changed = policy is not None or timeout is not None
    for key in tenant.index.iterate_members(tenant.session_prefix):
        try:
            found = context.sessions.find_summary(key.removeprefix(tenant.session_prefix))
        except ServiceError as error:
            if error.reason is ErrorReason.STORE_UNAVAILABLE:
                raise
            continue
        if found:
            summary, log, has_feedback = found
            ttl = context.sessions.compute_ttl(summary.opening, has_feedback)
            is_outdated = log.expires_at is not None if ttl is None else is_changed
            if is_outdated:
                tenant.store.set_expiry(key, log.end, ttl)
    if timeout is not None:
        log = policy.log if policy else LogState(tenant.policy_key)
        append_entry(tenant, prepare_entry(log, StoredValue({"idle_timeout": timeout}, {}), True), None)
    elif policy:
        tenant.store.delete_record(tenant.policy_key)
