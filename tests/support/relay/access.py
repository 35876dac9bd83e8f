"""Who gets in: the Host binding, NIP-42, NIP-98, Blossom tokens and relay membership."""

import base64
import hashlib
import json
import re
import time
from urllib.parse import urlsplit

from gateway.nostr.attestation import tag_owner
from gateway.nostr.event import decode_event, is_authentic
from tests.support.relay.refusal import Refused


class Access:
    def __init__(self, public_url, closed):
        self.public_url = public_url
        self.closed = closed
        self.requires_federation = False
        self.members = set()
        self.owners = {}
        self._used_tokens = set()

    @property
    def host(self):
        return _normal_host(urlsplit(self.public_url).netloc)

    @property
    def origin(self):
        return f"{'https' if self.public_url.startswith('wss://') else 'http'}://{self.host}"

    def check_host(self, request, message="relay: no community is configured for this host"):
        if _normal_host(request.headers.get("Host", "")) != self.host:
            raise Refused(message, 404)
        if self.requires_federation:
            raise Refused("authentication required\n", 401)

    def log_in(self, event, challenge):
        """Check a NIP-42 event. Returns the owner whose attestation was honoured, if any."""
        named, own = (
            _normal_url(url).replace("://localhost", "://127.0.0.1")
            for url in (event.value("relay") or "", self.origin.replace("http", "ws", 1))
        )
        is_fresh = abs(event.created_at - time.time()) <= 60 and event.value("challenge") == challenge
        if not (event.kind == 22242 and is_fresh and named == own and is_authentic(event)):
            raise Refused("auth-required: verification failed")
        tags = [tag for tag in event.tags if tag[:1] == ["auth"]]
        refusal = Refused("restricted: not a relay member")
        return self._admit(event.pubkey, tags[0] if len(tags) == 1 else (), refusal, register=True)

    def signer(self, request, body):
        """The NIP-98 event of a request. `spend` makes it single-use."""
        token = _token(request)
        url = self.origin + request.path
        drift = int(abs(token.created_at - time.time()))
        if token.kind != 27235:
            problem = f"expected kind 27235, got {token.kind}"
        elif not is_authentic(token):
            problem = "invalid Schnorr signature"
        elif drift > 60:
            problem = f"event timestamp outside ±60s window (delta: {drift}s)"
        elif _normal_url(token.value("u") or "") != _normal_url(url):
            problem = f"URL mismatch: event has `{token.value('u')}`, expected `{url}`"
        elif (token.value("method") or "").upper() != request.method:
            problem = f"method mismatch: event has `{token.value('method')}`, expected `{request.method}`"
        elif token.value("payload") not in (None, hashlib.sha256(body).hexdigest()):
            problem = "payload tag SHA-256 mismatch: request body does not match signed hash"
        else:
            return token
        raise Refused(f"NIP-98: NIP-98 HTTP Auth verification failed: {problem}", 401)

    def spend(self, token):
        if token.id in self._used_tokens:
            raise Refused("NIP-98: replay detected", 401)
        self._used_tokens.add(token.id)

    def check_member(self, request, pubkey):
        refusal = Refused("relay_membership_required", 403)
        refusal.extra["message"] = "You must be a relay member to access this relay"
        self._admit(pubkey, _header_tag(request), refusal, register=request.path == "/events")

    def media_user(self, request, verb, sha256):
        failure = Refused("authentication failed", 401)
        try:
            token = _token(request, lambda text: base64.urlsafe_b64decode(text + "=="))
        except Refused:
            raise failure from None
        now, expiration = time.time(), token.value("expiration") or ""
        in_time = expiration.isdigit() and int(expiration) > now and -5 <= now - token.created_at <= 3600
        is_meant = token.kind == 24242 and token.content.strip() and token.value("t") == verb
        if not (in_time and is_meant and is_authentic(token)):
            raise failure
        servers = [_normal_host(url.split("://")[-1].split("/")[0]) for url in token.values("server")]
        for_blob, for_server = token.has_tag("x", sha256), self.host in servers
        if verb == "upload" and not (for_blob and (for_server or not servers)):
            raise failure
        if not (for_blob or for_server):
            raise Refused("insufficient scope", 403)
        refusal = Refused("relay membership required", 403)
        self._admit(token.pubkey, _header_tag(request), refusal, register=False)
        return token.pubkey

    def _admit(self, pubkey, tag, refusal, *, register):
        # A closed relay never looks at the tag of a key that is a member itself.
        if self.closed and pubkey in self.members:
            return None
        owner = tag_owner(tag, pubkey) if self.closed or register else None
        if self.closed and owner not in self.members:
            raise refusal
        if owner and register:
            self.owners.setdefault(pubkey, owner)
        return owner


def _token(request, decode=lambda text: base64.b64decode(text, validate=True)):
    header = request.headers.get("Authorization", "")
    if not header.startswith("Nostr "):
        raise Refused("missing Nostr auth", 401)
    try:
        data = decode(header.removeprefix("Nostr "))
    except ValueError:
        raise Refused("invalid base64 in Nostr auth", 401) from None
    try:
        return decode_event(data)
    except ValueError:
        raise Refused("invalid NIP-98 event JSON", 401) from None


def _header_tag(request):
    try:
        tag = json.loads(request.headers.get("x-auth-tag", "[]"))
    except ValueError:
        return ()
    return tag if isinstance(tag, list) and all(isinstance(part, str) for part in tag) else ()


def _normal_host(host):
    return re.sub(r":(80|443)$", "", host.strip().lower()).removesuffix(".")


def _normal_url(url):
    parts = urlsplit(url)
    default_port = ":443" if parts.scheme in ("wss", "https") else ":80"
    return f"{parts.scheme}://{parts.netloc.lower().removesuffix(default_port)}{parts.path.rstrip('/')}"
