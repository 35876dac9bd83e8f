"""From a template and its values to a response. Every value is escaped."""

import base64
import hashlib
import re
from pathlib import Path
from typing import Any

import jinja2
from aiohttp import web
from markupsafe import Markup, escape

from gateway import __version__
from gateway.model import text

STATIC = Path(__file__).with_name("static")
# The login page carries its style, since nothing else is served without a login.
_STYLE = (STATIC / "console.css").read_text("utf-8")
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' 'sha256-{_STYLE_HASH}'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def page(template: str, *, status: int = 200, **values: Any) -> web.Response:
    html = _templates.get_template(template).render(values)
    return web.Response(status=status, text=html, content_type="text/html")


def _as_text(value: object) -> object:
    return text.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _prose(sentence: str) -> Markup:
    """What stands in backticks is set as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text.printable(sentence)))))


def _number(amount: float | None) -> str:
    return "unknown" if amount is None else f"{amount:,.0f}"


def _usd(amount: float | None) -> str:
    return "unknown" if amount is None else f"${amount:,.{4 if 0 < amount < 0.01 else 2}f}"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("gateway.console"),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals |= {"version": __version__, "style": Markup(_STYLE)}
_templates.filters |= {"prose": _prose, "number": _number, "usd": _usd}
_templates.filters |= {
    each.__name__: each for each in (text.duration, text.moment, text.one_line, text.several, text.timestamp)
}
