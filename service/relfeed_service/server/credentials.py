"""API keys and TLS certificates. The supervisor reads their files, and sends the contents to the workers."""

import ssl
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import grpc

from relfeed_service.rpc.api_keys import ApiKeyRegistry
from relfeed_service.server.config import ServerSettings, StartupError, read_secret


@dataclass(frozen=True, repr=False)
class TlsIdentity:
    """The contents of PEM files."""

    certificate_chain: str
    private_key: str
    client_authority: str | None

    def create_ssl_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with tempfile.NamedTemporaryFile(buffering=0) as file:  # `ssl` loads a key only from a file
            file.write(f"{self.certificate_chain}\n{self.private_key}".encode())
            context.load_cert_chain(file.name, password="")
            if self.client_authority is not None:
                file.truncate(file.seek(0))
                file.write(self.client_authority.encode())
                context.load_verify_locations(file.name)
                context.verify_mode = ssl.CERT_REQUIRED
        return context

    def create_grpc_configuration(self) -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration(
            [(self.private_key.encode(), self.certificate_chain.encode())],
            self.client_authority.encode() if self.client_authority else None,
        )


@dataclass(frozen=True, repr=False)
class Credentials:
    api_keys: ApiKeyRegistry
    tls: TlsIdentity | None


def load_api_keys(settings: ServerSettings) -> ApiKeyRegistry:
    if settings.api_keys is None and settings.api_keys_file is None:
        return ApiKeyRegistry()
    file_text = read_secret(settings.api_keys_file, "--api-keys-file") if settings.api_keys_file else ""
    try:
        return ApiKeyRegistry.from_text(f"{file_text}\n{settings.api_keys or ''}")
    except ValueError as error:
        raise StartupError(str(error)) from None


def load_tls_identity(settings: ServerSettings) -> TlsIdentity | None:
    if not (settings.tls_cert or settings.tls_key or settings.tls_client_ca):
        return None
    if not (settings.tls_cert and settings.tls_key):
        raise StartupError("TLS needs both --tls-cert and --tls-key")
    identity = TlsIdentity(
        read_secret(settings.tls_cert, "--tls-cert"),
        read_secret(settings.tls_key, "--tls-key"),
        read_secret(settings.tls_client_ca, "--tls-client-ca") if settings.tls_client_ca else None,
    )
    try:
        identity.create_ssl_context()  # gRPC would report only that it can't bind the port
    except ssl.SSLError as error:
        raise StartupError(
            f"the TLS files must be PEM, with an unencrypted key that matches the certificate: {error}"
        ) from None
    return identity


def create_grpc_credentials(
    identity: TlsIdentity, get_identity: Callable[[], TlsIdentity | None]
) -> grpc.ServerCredentials:
    """Return credentials that start with `identity`, and follow `get_identity` at each handshake."""

    def fetch_changed_configuration() -> grpc.ServerCertificateConfiguration | None:
        nonlocal identity
        previous, identity = identity, get_identity() or identity
        return None if identity == previous else identity.create_grpc_configuration()

    return grpc.dynamic_ssl_server_credentials(
        identity.create_grpc_configuration(),
        fetch_changed_configuration,  # type: ignore[arg-type]  # the stubs omit None
        bool(identity.client_authority),
    )
