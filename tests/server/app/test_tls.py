import shutil

import pytest

import actfeed
from actfeed_proto.errors import AccessDeniedError, InvalidArgumentError, UnavailableError
from tests.daemons import serve
from tests.server.calls import token_of, write_tokens
from tests.server.certificates import Authority
from tests.support import ids_of


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("lab"), "lab")


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("stranger"), "stranger")


def serve_tls(store, pair, **settings):
    return serve({"acts": store}, tls_cert=pair[0], tls_key=pair[1], **settings)


@pytest.mark.parametrize("transport", ["grpc", "auto"])
def test_tls_with_a_token_gives_the_same_batches(store, lab, open_feed, tmp_path, transport):
    tokens = write_tokens(tmp_path / "tokens.toml", job=None)
    with serve_tls(store, lab.issue("daemon"), tokens=tokens) as daemon:
        credentials = {"tls": actfeed.TLS(ca=lab.cert), "token": token_of("job")}
        with open_feed(server=daemon.address, transport=transport, **credentials) as feed:
            assert ids_of(feed) == ids_of(open_feed())


def test_each_failed_handshake_says_what_to_change(store, daemon, lab, stranger, open_feed):
    trusting = actfeed.TLS(ca=lab.cert)
    with pytest.raises(AccessDeniedError, match="does not use TLS"):
        open_feed(server=daemon.address, tls=trusting)
    with serve_tls(store, lab.issue("daemon", "DNS:store.test")) as secure:
        for tls in (True, actfeed.TLS(ca=stranger.cert)):
            with pytest.raises(AccessDeniedError, match=r"not trusted.*TLS\(ca="):
                open_feed(server=secure.address, tls=tls)
        with pytest.raises(AccessDeniedError, match=r"another host name.*server_name"):
            open_feed(server=secure.address, tls=trusting)
        with pytest.raises(UnavailableError, match="if it uses TLS, pass tls="):
            open_feed(server=secure.address, timeout=0.3)
        named = actfeed.TLS(ca=lab.cert, server_name="store.test")
        assert open_feed(server=secure.address, tls=named).num_rows == 1000


def test_mutual_tls_admits_only_the_authoritys_clients(store, lab, stranger, open_feed):
    def signed_by(authority):
        cert, key = authority.issue("client")
        return actfeed.TLS(ca=lab.cert, cert=cert, key=key)

    with serve_tls(store, lab.issue("daemon"), tls_client_ca=lab.cert) as daemon:
        for tls in (actfeed.TLS(ca=lab.cert), signed_by(stranger)):
            with pytest.raises(UnavailableError, match=r"TLS\(cert=, key=\)"):
                open_feed(server=daemon.address, tls=tls, timeout=0.3)
        with open_feed(server=daemon.address, tls=signed_by(lab)) as feed:
            assert len(ids_of(feed)) == 11


def test_a_renewed_certificate_is_used_after_a_reload(store, lab, stranger, open_feed):
    pair = lab.issue("daemon")
    with serve_tls(store, pair) as daemon:
        for old, new in zip(pair, stranger.issue("daemon"), strict=True):
            shutil.copy(new, old)
        daemon.certificates.reload()
        for _ in range(2):
            assert open_feed(server=daemon.address, tls=actfeed.TLS(ca=stranger.cert)).num_rows


def test_unusable_files_are_named_before_any_connection(store, lab, open_feed, tmp_path):
    (cert, key), (_, other_key) = lab.issue("one"), lab.issue("two")
    for arguments, message in [
        ({"ca": tmp_path / "absent.pem"}, r"cannot read TLS ca .*absent\.pem"),
        ({"ca": key}, "holds no certificate"),
        ({"cert": cert}, "go together"),
        ({"cert": cert, "key": other_key}, "is not the private key of"),
        ({"cert": cert, "key": key.read_text()}, r"TLS key \(PEM text\)"),
        ({"cert": cert, "key": key.read_bytes()}, "must be the path of a PEM file, not bytes"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            actfeed.TLS(**arguments)
    with pytest.raises(InvalidArgumentError, match=r"tls must be True or an actfeed\.TLS"):
        open_feed(tls=str(lab.cert))
    with pytest.raises(InvalidArgumentError, match=r"--tls-key .* is not the private key"):
        serve_tls(store, (cert, other_key))
    with pytest.raises(InvalidArgumentError, match="--tls-client-ca needs TLS"):
        serve({"acts": store}, tls_client_ca=lab.cert)
