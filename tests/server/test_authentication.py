"""API keys, tenants, TLS and their reload, on both network transports."""

import signal
import ssl

import grpc
import pytest
import trustme

import relfeed
from relfeed import _grpc_transport
from relfeed.v1 import relfeed_pb2 as pb
from relfeed_service.rpc.api_keys import ApiKeyRegistry
from relfeed_service.rpc.dispatch import RPCS, SERVICE
from relfeed_service.rpc.http.routes import ROUTES
from tests.faults.deployment import list_worker_processes
from tests.server.http_client import HttpClient, send_request
from tests.servers import Server, wait_until
from tests.session_helpers import get_session_snapshot, make_clustered_vectors

SHOP_KEY, LAB_KEY, SECOND_SHOP_KEY = "shop-key-0123456789", "lab-key-01234567890", "second-shop-key-0123"
INVALID_AUTHORIZATIONS = [None, f"Bearer {SHOP_KEY[:-1]}x", "Bearer", SHOP_KEY]
ONE_VECTOR = pb.Matrix(rows=1, columns=8, values=[1] * 8)


@pytest.fixture(scope="module")
def authenticated_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("authenticated")
    key_file = directory / "keys"
    key_file.write_text(f"\ufeff# tenants\r\nshop:{SHOP_KEY}\r\n\r\n  shop: {SECOND_SHOP_KEY}\r\n")
    flags = ["--api-keys-file", key_file, "--log-level", "debug", "--http-port", 0]
    with Server(directory, *flags, env={"RELFEED_API_KEYS": f"lab:{LAB_KEY}"}) as server:
        yield server


@pytest.fixture(scope="module")
def shop_session(authenticated_server):
    with relfeed.Client(authenticated_server.address, api_key=SHOP_KEY) as client:
        collection = client.create_collection("products", make_clustered_vectors())
        yield client.create_session(collection, query=0, feedback={4: 1})


def call_rpc(server, rpc_name, session_id, authorization):
    """Call the RPC on the shop's session and collection, and return its responses."""
    method = SERVICE.methods_by_name[rpc_name]
    fields = {
        "session_id": session_id,
        "name": "products",
        "settings": pb.SessionSettings(collection="products"),
        "select": pb.SelectOptions(count=1),
        "items": pb.Items(vectors=ONE_VECTOR, ids=pb.Ids(integers=[1])),
        "vectors": ONE_VECTOR,
        "ids": pb.Ids(integers=[1]),
    }
    if rpc_name == "SubmitFeedback":
        fields["feedback"] = pb.Feedback(relevant=pb.Ids(integers=[1]))
    request = RPCS[rpc_name].request_type(
        **{name: value for name, value in fields.items() if name in method.input_type.fields_by_name}
    )
    metadata = [("authorization", authorization)] if authorization else []
    with grpc.insecure_channel(server.address) as channel:
        stream = channel.stream_stream(f"/{SERVICE.full_name}/{rpc_name}")
        responses = stream(iter([request.SerializeToString()]), metadata=metadata, timeout=60)
        return [getattr(pb, method.output_type.name).FromString(response) for response in responses]


@pytest.mark.parametrize("rpc_name", RPCS)
def test_rpc_without_valid_key_is_rejected(authenticated_server, shop_session, rpc_name):
    for authorization in INVALID_AUTHORIZATIONS:
        with pytest.raises(grpc.RpcError) as caught:
            call_rpc(authenticated_server, rpc_name, shop_session.id, authorization)
        assert caught.value.code() is grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: f"{route.method} {route.path}")
def test_route_without_valid_key_is_rejected(authenticated_server, shop_session, route):
    path = route.path.format(session_id=shop_session.id, name="products")
    for authorization in INVALID_AUTHORIZATIONS:
        headers = {"Authorization": authorization} if authorization else {}
        response = send_request(authenticated_server.http_address, route.method, path, headers=headers)
        assert (response.status, response.json["reason"]) == (401, "UNAUTHENTICATED")
        assert response.getheader("WWW-Authenticate") == "Bearer"


@pytest.mark.parametrize("rpc_name", RPCS)
def test_rpc_of_another_tenant_reads_and_changes_nothing(authenticated_server, shop_session, rpc_name):
    def call_as_lab(name):
        return call_rpc(authenticated_server, name, shop_session.id, f"Bearer {LAB_KEY}")

    snapshot = get_session_snapshot(shop_session)
    if rpc_name in ("ListSessions", "ListCollections"):
        assert call_as_lab(rpc_name)[0].ByteSize() == 0
    elif rpc_name == "CreateCollection":  # each tenant has its own names
        assert call_as_lab(rpc_name)[0].collection.item_count == 1
        call_as_lab("DeleteCollection")
    else:
        with pytest.raises(grpc.RpcError) as caught:
            call_as_lab(rpc_name)
        assert caught.value.code() is grpc.StatusCode.NOT_FOUND
    assert get_session_snapshot(shop_session) == snapshot


def test_http_key_selects_the_same_tenant_as_grpc(authenticated_server, shop_session):
    address = authenticated_server.http_address
    assert HttpClient(address, SHOP_KEY).session(shop_session.id).feedback() == {4: 1}
    with pytest.raises(relfeed.NotFound):
        HttpClient(address, LAB_KEY).session(shop_session.id).feedback()


def test_second_key_of_a_tenant_works_and_no_key_is_logged(authenticated_server, shop_session):
    server = authenticated_server
    with relfeed.Client(server.address, api_key=SECOND_SHOP_KEY) as client:
        assert client.session(shop_session.id).feedback() == {4: 1}
    with (
        relfeed.Client(server.address, api_key=LAB_KEY * 2) as client,
        pytest.raises(relfeed.Unauthenticated),
    ):
        client.list_sessions()
    malformed_header = {"Authorization": f"Bearer {SHOP_KEY}\x01"}
    assert send_request(server.http_address, "GET", "/v1/sessions", headers=malformed_header).status == 400
    assert "ListFeedback: OK" in server.log
    assert not any(key in server.log for key in (SHOP_KEY, LAB_KEY, SECOND_SHOP_KEY))


def test_unnamed_key_is_its_own_tenant():
    registry = ApiKeyRegistry.from_text(f"{SHOP_KEY},{LAB_KEY}")
    assert len({registry.authenticate_tenant(f"bearer {key}") for key in (SHOP_KEY, LAB_KEY)}) == 2
    with pytest.raises(ValueError, match="two tenants"):
        ApiKeyRegistry.from_text(f"a:{SHOP_KEY}\nb:{SHOP_KEY}")


def test_sdk_rejects_plaintext_key_beyond_loopback(authenticated_server, monkeypatch):
    assert not _grpc_transport.is_local_address("relfeed.invalid:50051")
    monkeypatch.setattr(_grpc_transport, "is_local_address", lambda _: False)
    with pytest.raises(relfeed.InvalidArgument, match="unencrypted"):
        relfeed.Client(authenticated_server.address, api_key=SHOP_KEY)


def issue_certificate(authority, path_prefix):
    """Write a certificate for 127.0.0.1 and its key, and return both paths."""
    certificate = authority.issue_cert("127.0.0.1")
    paths = path_prefix.with_suffix(".crt"), path_prefix.with_suffix(".key")
    certificate.cert_chain_pems[0].write_to_path(paths[0])
    certificate.private_key_pem.write_to_path(paths[1])
    return paths


def create_authority(path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(path)
    return authority


def list_working_transports(server, tls, api_key=None):
    """Return the transports on which a new connection can list sessions."""
    transports, context = [], None
    with relfeed.Client(server.address, tls=tls, api_key=api_key, patience=0) as client:
        try:
            client.list_sessions()
            transports.append("grpc")
        except relfeed.Unavailable, relfeed.Unauthenticated:
            pass
    if tls:
        context = ssl.create_default_context(cafile=tls.ca)
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key)
    headers = {"Authorization": f"Bearer {api_key}"}
    try:
        response = send_request(server.http_address, "GET", "/v1/sessions", None, headers, context)
    except OSError:
        return transports
    return transports + ["http"] * (response.status == 200)


@pytest.mark.parametrize("is_mutual", [False, True])
def test_tls_accepts_only_trusted_peers(tmp_path, is_mutual):
    authority_path = tmp_path / "ca.crt"
    authority = create_authority(authority_path)
    certificate, key = issue_certificate(authority, tmp_path / "server")
    trusted = relfeed.Tls(authority_path, *issue_certificate(authority, tmp_path / "trusted"))
    untrusted = relfeed.Tls(authority_path, *issue_certificate(trustme.CA(), tmp_path / "untrusted"))
    flags = ["--tls-cert", certificate, "--tls-key", key, *["--tls-client-ca", authority_path] * is_mutual]
    with Server(tmp_path, *flags, "--http-port", 0) as server:
        assert list_working_transports(server, trusted) == ["grpc", "http"]
        for tls in (relfeed.Tls(authority_path), untrusted):
            assert list_working_transports(server, tls) == ([] if is_mutual else ["grpc", "http"])
        assert list_working_transports(server, relfeed.Tls()) == []
        assert list_working_transports(server, None) == []


def test_sighup_reloads_valid_credentials_and_keeps_them_over_invalid_ones(tmp_path):
    def write_credentials(name, api_key):
        key_file.write_text(f"shop:{api_key}")
        authority = create_authority(tmp_path / f"{name}-ca.crt")
        authority.cert_pem.write_to_path(tmp_path / "clients.crt")
        issue_certificate(authority, tmp_path / "server")
        return relfeed.Tls(tmp_path / f"{name}-ca.crt", *issue_certificate(authority, tmp_path / name))

    key_file = tmp_path / "keys"
    old_tls = write_credentials("old", SHOP_KEY)
    flags = ["--api-keys-file", key_file, "--http-port", 0, "--tls-client-ca", tmp_path / "clients.crt"]
    flags += ["--tls-cert", tmp_path / "server.crt", "--tls-key", tmp_path / "server.key"]
    with Server(tmp_path, *flags) as server:
        assert list_working_transports(server, old_tls, SHOP_KEY) == ["grpc", "http"]
        (worker,) = list_worker_processes(server)

        new_tls = write_credentials("new", SECOND_SHOP_KEY)
        worker.send_signal(signal.SIGHUP)  # as when the whole process group gets it
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: list_working_transports(server, new_tls, SECOND_SHOP_KEY) == ["grpc", "http"])
        assert list_working_transports(server, new_tls, SHOP_KEY) == []
        old_client_certificate = relfeed.Tls(new_tls.ca, old_tls.cert, old_tls.key)
        for tls in (old_tls, old_client_certificate):
            assert list_working_transports(server, tls, SECOND_SHOP_KEY) == []
        assert list_worker_processes(server) == [worker]

        key_file.write_text("")
        (tmp_path / "server.key").write_text("truncated")
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "keeping the previous TLS certificates" in server.log)
        assert "keeping the previous API keys" in server.log
        worker.kill()  # its replacement must get the previous credentials too
        wait_until(lambda: list_working_transports(server, new_tls, SECOND_SHOP_KEY) == ["grpc", "http"])
        assert list_working_transports(server, new_tls) == []
