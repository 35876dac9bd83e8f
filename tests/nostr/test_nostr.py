import msgspec
import nostr_sdk
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.nostr import nip19, nip44
from gateway.nostr.attestation import attest, attested_owner
from gateway.nostr.event import decode_event, encode_json, is_authentic, sign_event
from gateway.nostr.keys import Keys, npub, parse_pubkey
from gateway.nostr.threads import Thread, thread_of, under
from tests.support.people import AGENT, OWNER, STRANGER, message

A, B = "a" * 64, "b" * 64


@given(st.text(), st.lists(st.lists(st.text(), min_size=1, max_size=3), max_size=3))
def test_a_second_implementation_accepts_what_we_sign(content, tags):
    event = sign_event(AGENT, 9, content, tags, created_at=1)
    assert nostr_sdk.Event.from_json(encode_json(event).decode()).verify()
    assert is_authentic(decode_event(encode_json(event)))


@pytest.mark.parametrize(
    "change",
    [
        {"content": "x"},
        {"id": A},
        {"pubkey": OWNER.pubkey},
        {"pubkey": "ab"},
        {"sig": "0" * 128},
        {"sig": ""},
    ],
)
def test_an_altered_event_is_not_authentic(change):
    assert not is_authentic(msgspec.structs.replace(message(AGENT), **change))


@pytest.mark.parametrize("data", [b"", b"[]", b"{}", b'{"x":' + b"[" * 100_000, b'{"id":"\xff"}'])
def test_junk_is_a_value_error(data):
    with pytest.raises(ValueError, match=r"event|utf-8"):
        decode_event(data)


def test_a_lone_surrogate_is_scrubbed_before_signing():
    assert is_authentic(event := sign_event(AGENT, 9, "a\ud800b", created_at=1))
    assert event.content == "a?b"


def test_bech32_agrees_with_a_second_implementation():
    theirs = nostr_sdk.Keys.parse(AGENT.secret.hex())
    assert (AGENT.nsec, npub(AGENT.pubkey)) == (
        theirs.secret_key().to_bech32(),
        theirs.public_key().to_bech32(),
    )
    assert Keys.parse(f" {AGENT.nsec.upper()}\n") == AGENT
    assert parse_pubkey(npub(AGENT.pubkey)) == AGENT.pubkey


@pytest.mark.parametrize("text", [AGENT.nsec[:-1], npub(AGENT.pubkey), "0" * 64, "f" * 64, "hunter2"])
def test_a_bad_secret_is_refused_without_being_quoted(text):
    with pytest.raises(ValueError, match=r"^its? ") as raised:
        Keys.parse(text)
    assert text not in str(raised.value)


def test_event_ids_are_read_from_note_and_nevent():
    hint = b"wss://relay.example.com/" + b"x" * 60
    nevent = nip19.encode("nevent", bytes([1, len(hint)]) + hint + bytes([0, 32]) + bytes.fromhex(A))
    assert nip19.decode_event_id(nevent) == A
    assert nip19.decode_event_id("nostr:" + nostr_sdk.EventId.parse(B).to_bech32()) == B


@pytest.mark.parametrize(
    ("conditions", "valid"),
    [
        ("", True),
        ("kind=9&created_at<101&created_at>99", True),
        ("kind=1", False),
        ("created_at<100", False),
        ("created_at>100", False),
        ("kind=09", False),
        ("kind=9&", False),
        ("kind=9\n", False),
        ("created_at<4294967296", False),
        ("author=1", False),
    ],
)
def test_attestation_conditions_are_applied(conditions, valid):
    event = message(AGENT, tags=[attest(OWNER, AGENT.pubkey, conditions)], at=100)
    assert attested_owner(event) == (OWNER.pubkey if valid else None)


@pytest.mark.parametrize(
    "tags",
    [
        [attest(OWNER, STRANGER.pubkey)],
        [attest(AGENT, AGENT.pubkey)],
        [attest(OWNER, AGENT.pubkey)] * 2,
        [attest(OWNER, AGENT.pubkey), ["auth"]],
        [[*attest(OWNER, AGENT.pubkey), ""]],
        [[part if part == "auth" else part.upper() for part in attest(OWNER, AGENT.pubkey)]],
    ],
    ids=["borrowed", "self-signed", "twice", "beside a stub", "five parts", "upper case"],
)
def test_a_flawed_attestation_proves_nothing(tags):
    assert attested_owner(message(AGENT, tags=tags)) is None


@pytest.mark.parametrize(
    ("tags", "thread"),
    [
        ([["e", A]], None),
        ([["e", A, "", "root"]], None),
        ([["e", "junk", "", "reply"]], None),
        ([["e", A.upper(), "", "reply"]], Thread(A, A)),
        ([["e", A, "", "root"], ["e", B, "", "reply"]], Thread(A, B)),
    ],
)
def test_thread_markers(tags, thread):
    event = message(OWNER, tags=tags)
    assert thread_of(event) == thread
    assert under(event) == Thread(thread.root if thread else event.id, event.id)


@pytest.mark.parametrize(
    "text", ["a", "é" * 16, "x" * 33, "x" * 257, "🐝" * 1000, "x" * nip44.MAX_PLAINTEXT_BYTES]
)
def test_nip44_agrees_with_a_second_implementation(text):
    key = nip44.conversation_key(AGENT, OWNER.pubkey)
    owner, agent = nostr_sdk.SecretKey.parse(OWNER.nsec), nostr_sdk.PublicKey.parse(AGENT.pubkey)
    assert nostr_sdk.nip44_decrypt(owner, agent, nip44.encrypt(key, text)) == text
    assert nip44.decrypt(key, nostr_sdk.nip44_encrypt(owner, agent, text, nostr_sdk.Nip44Version.V2)) == text


def test_nip44_refuses_another_key():
    payload = nip44.encrypt(nip44.conversation_key(AGENT, OWNER.pubkey), "secret")
    with pytest.raises(ValueError, match="another key"):
        nip44.decrypt(nip44.conversation_key(STRANGER, OWNER.pubkey), payload)
