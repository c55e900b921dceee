import traceback

import grpc
import pytest

from actfeed_proto.errors import AccessDeniedError, InvalidArgumentError, NotFoundError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import SERVICE
from actfeed_server.app.security import check_exposure
from actfeed_server.app.settings import Settings
from actfeed_server.rpc.access import Tokens
from tests.daemons import metric, serve
from tests.server.calls import Caller, requests_for, spec, token_of, write_tokens
from tests.support import ids_of

METHODS = list(requests_for("acts"))


@pytest.fixture(scope="module")
def guarded(store, tmp_path_factory):
    path = tmp_path_factory.mktemp("tokens") / "tokens.toml"
    write_tokens(path, admin=None, guest=["acts", "planned"])
    with serve({"acts": store, "embargoed": store}, tokens=path) as daemon:
        yield daemon


def test_every_method_of_the_protocol_is_covered_here():
    methods = pb.DESCRIPTOR.services_by_name["Actfeed"].methods_by_name
    assert {*METHODS, "ListStores"} == set(methods)


@pytest.mark.parametrize("method", [*METHODS, "ListStores"])
@pytest.mark.parametrize("token", [None, "wrong", token_of("admin")[:-1], token_of("admin") + "x"])
def test_a_call_without_a_known_token_is_refused(guarded, method, token):
    with Caller(guarded.address, token) as caller, pytest.raises(AccessDeniedError) as refusal:
        caller.ask(method, *requests_for("acts").get(method, [b""]))
    assert refusal.value.__cause__.code() == grpc.StatusCode.UNAUTHENTICATED
    assert "acts" not in str(refusal.value)
    assert metric(guarded, "actfeed_refusals_total", reason="unauthenticated")


@pytest.mark.parametrize("method", METHODS)
def test_a_token_reaches_only_its_own_stores(guarded, method):
    with Caller(guarded.address, token_of("guest")) as guest:
        assert guest.ask(method, *requests_for("acts")[method])
        messages = set()
        for name in ("embargoed", "absent"):
            with pytest.raises(AccessDeniedError, match="'guest' does not cover") as refusal:
                guest.ask(method, *requests_for(name)[method])
            messages.add(str(refusal.value).replace(name, ""))
        assert len(messages) == 1
    with Caller(guarded.address, token_of("admin")) as admin:
        assert admin.ask(method, *requests_for("embargoed")[method])


def test_listings_hide_the_stores_that_a_token_does_not_cover(guarded):
    with Caller(guarded.address, token_of("guest")) as guest:
        assert guest.stores() == ["acts"]
        with pytest.raises(NotFoundError, match=r"it serves 'acts'$"):
            guest.ask("OpenFeed", spec("planned"))


def test_health_needs_no_token(guarded):
    with Caller(guarded.address) as stranger:
        assert stranger.health() == stranger.health(SERVICE) == "SERVING"


def test_a_feed_takes_its_token_from_an_argument_or_the_environment(
    guarded, open_feed, monkeypatch
):
    with pytest.raises(AccessDeniedError, match="pass token=, or set ACTFEED_TOKEN"):
        open_feed(server=guarded.address)
    monkeypatch.setenv("ACTFEED_TOKEN", token_of("guest") + "\n")
    feed = open_feed(server=guarded.address, subset=[1, 2], shuffle=False)
    assert ids_of(feed) == [[1, 2]]
    assert "s3cret" not in f"{feed!r} {vars(feed)} {feed.state_dict()} {feed.stats()}"
    assert open_feed("embargoed", server=guarded.address, token=token_of("admin")).num_rows == 1000
    for token in ("s3cret with spaces", "s3cret\u00e9", b"s3cret", ""):
        with pytest.raises(InvalidArgumentError, match="token must be text") as refusal:
            open_feed(token=token)
        assert "s3cret" not in str(refusal.value)


ENTRY = '[[tokens]]\nname = "a"\ntoken = "s3cret-0123456789"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no token"),
        (ENTRY + 'store = ["acts"]', "unknown key 'store' in entry 1 .* did you mean stores"),
        (ENTRY + "stores = [1]", "must be a list of names"),
        (ENTRY + ENTRY, "have one token"),
        (ENTRY.replace("-0123456789", ""), "fewer than 16 characters"),
        (ENTRY.replace("-", " "), "no spaces"),
        (ENTRY.replace('name = "a"', ""), "needs a name"),
        (ENTRY.replace('9"', "9"), "not valid TOML: .*line 3"),
        ('tokens = ["s3cret-0123456789"]', r"must be a line \[\[tokens\]\]"),
    ],
)
def test_a_faulty_tokens_file_is_refused_without_quoting_a_token(tmp_path, text, message):
    (tmp_path / "tokens.toml").write_text(text)
    with pytest.raises(InvalidArgumentError, match=message) as refusal:
        Tokens(tmp_path / "tokens.toml")
    assert "s3cret" not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize(
    ("listen", "given", "refusal"),
    [
        ("127.0.0.1:0", [], None),
        ("localhost:0", ["tokens"], None),
        ("[::1]:0", [], None),
        ("unix:/run/actfeed/socket", [], None),
        ("0.0.0.0:0", [], "could read every store"),
        ("[::]:0", [], "could read every store"),
        ("192.0.2.1:0", ["tls_cert"], "could read every store"),
        ("0.0.0.0:0", ["tokens"], "in plain text"),
        ("0.0.0.0:0", ["tokens", "tls_cert"], None),
        ("0.0.0.0:0", ["tls_client_ca", "tls_cert"], None),
        ("0.0.0.0:0", ["insecure"], None),
    ],
)
def test_listening_beyond_loopback_needs_tls_and_authentication(listen, given, refusal):
    settings = Settings({}, listen, **dict.fromkeys(given, True))  # Only checked, never bound.
    if refusal:
        with pytest.raises(InvalidArgumentError, match=f"{refusal}.*--insecure"):
            check_exposure(settings)
    else:
        assert check_exposure(settings) is None
