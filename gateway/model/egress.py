"""What a sandboxed worker may reach."""

import re
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

Address = IPv4Address | IPv6Address

_HOST = re.compile(
    r"(?P<host>(\*\.)?\w[\w-]*(\.[\w-]+)*|\[[0-9a-f:.]+\])\.?(:(?P<port>[0-9]{1,5}))?", re.ASCII
)
_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# The clouds' metadata services that are not at a link-local address: AWS, Google, Alibaba, Azure and Oracle.
_METADATA = tuple(
    map(ip_network, ("fd00:ec2::/32", "fd20:ce::254", "100.100.100.200", "168.63.129.16", "192.0.0.0/24"))
)


@dataclass(frozen=True, slots=True)
class Egress:
    items: tuple[str, ...] = ("public",)
    """`any` or `none` alone, or else `public` and hosts: `name`, `*.name` or an address, perhaps with a port."""

    @classmethod
    def parse(cls, text: str) -> "Egress":
        """Raises ValueError."""
        words = re.findall(r"[^,\s]+", text.lower())
        if not words or (len(words) > 1 and not {"any", "none"}.isdisjoint(words)):
            raise ValueError("write public, any or none, or a list of hosts. A list takes no any or none.")
        return cls(tuple(dict.fromkeys(_item(number, word) for number, word in enumerate(words, 1))))

    def __str__(self) -> str:
        return ",".join(self.items)

    @property
    def is_narrow(self) -> bool:
        """Whether most of the internet is closed."""
        return {"any", "public"}.isdisjoint(self.items)

    def names(self, host: str, port: int | None) -> bool:
        """Whether the operator has vouched for this very host, so that it need not be public."""
        host = _plain(host)
        is_listed = host not in ("public", "none") and not {host, f"{host}:{port}"}.isdisjoint(self.items)
        return is_listed or self.items == ("any",)

    def may_look_up(self, host: str, port: int) -> bool:
        """A lookup is itself a message to whoever runs the domain, so it is judged first."""
        labels = _plain(host).split(".")
        domains = ("*." + ".".join(labels[start:]) for start in range(1, len(labels)))
        is_covered = any(domain in self.items or f"{domain}:{port}" in self.items for domain in domains)
        return "public" in self.items or is_covered or self.names(host, port)

    def may_dial(self, host: str, port: int, address: Address) -> bool:
        """`address` is one that `host` resolved to."""
        if self.names(str(address), port):
            return True
        if self.names(host, port):
            return not _is_metadata(_unwrapped(address))
        return self.may_look_up(host, port) and _is_public(_unwrapped(address))


def _item(number: int, word: str) -> str:
    with suppress(ValueError):
        return _plain(str(IPv6Address(word)))
    with suppress(UnicodeError):
        word = word.encode("idna").decode()
    if word in ("on", "off", "true", "false", "yes", "no", "all", "private"):
        raise ValueError(f"{word} is not one of public, any and none, or a host.")
    if not (found := _HOST.fullmatch(word)) or not 0 < int(found["port"] or 1) < 65536:
        raise ValueError(
            f"item {number} is not a host. Write it like example.com, *.example.com or 10.0.0.5:8080, "
            "with no scheme or path."
        )
    return _plain(found["host"]) + (f":{int(found['port'])}" if found["port"] else "")


def _plain(host: str) -> str:
    """One spelling for each host. An IPv6 address is in brackets."""
    try:
        address = ip_address(host.strip("[]"))
    except ValueError:
        return host.lower().removesuffix(".")
    return f"[{address}]" if address.version == 6 else str(address)


def _unwrapped(address: Address) -> Address:
    """The IPv4 address that an IPv6 address leads to, if any."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def _is_metadata(address: Address) -> bool:
    return address.is_link_local or any(address in network for network in _METADATA)


def _is_public(address: Address) -> bool:
    is_unicast = address in _GLOBAL_UNICAST if address.version == 6 else not address.is_multicast
    return is_unicast and address.is_global and not _is_metadata(address)
