"""Whether a server's name for a model is the one that was asked for."""

import re
from urllib.parse import urlsplit

from emdash_guard.model.names import SHORT_NAMES

_DEFAULT_VERSION = re.compile(r"(@main|:latest|\.gguf)$")
_DATED = re.compile(r"-(latest|\d{4}-\d\d-\d\d|\d{8}|0\d{3}|1[0-2]\d\d)$")
_RELEASE = re.compile(r"-(\d{4}-\d\d-\d\d|\d{8})$")
ANTHROPIC_HOST = "api.anthropic.com"
VENDOR_HOSTS = ("api.openai.com", ANTHROPIC_HOST)


def names_fixed_weights(url: str, name: str | None) -> bool:
    """These vendors never put other weights behind the name of a dated release."""
    return urlsplit(url).hostname in VENDOR_HOSTS and bool(_RELEASE.search(name or ""))


def same_model(asked: str, served: str) -> bool:
    """Allows for letter case, a short name, an owner left out, and an alias's dated release."""
    wanted = {_plain(asked), _plain(SHORT_NAMES.get(asked.casefold(), asked))}
    found = {_plain(served), _DATED.sub("", _plain(served))}
    return any(_alike(a, b) for a in wanted for b in found)


def answers_for(asked: str, answered: str) -> bool:
    """A router also takes a suffix that picks a route, as in `model:fast`, and leaves it off."""
    unrouted = asked.rpartition(":")[0]
    if unrouted and ":" not in answered and same_model(unrouted, answered):
        return True
    return same_model(asked, answered)


def _plain(name: str) -> str:
    return _DEFAULT_VERSION.sub("", name.strip().casefold()).rstrip("/").replace(":", "-")


def _alike(one: str, other: str) -> bool:
    return one == other or one.endswith(f"/{other}") or other.endswith(f"/{one}")
