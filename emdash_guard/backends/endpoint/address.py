"""Where a server is, with the secrets that reach it kept apart."""

import base64
import os
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from emdash_guard.backends.base import BackendSettings
from emdash_guard.errors import InputError

_EXAMPLE = "such as http://127.0.0.1:8000/v1"
_ACCOUNT = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}


@dataclass(frozen=True)
class Address:
    url: str
    """Without a user or password, so safe to show."""
    headers: dict[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)


def read_address(settings: BackendSettings) -> Address:
    """Check the endpoint's URL and read the key. No message repeats a URL, which may hold one."""
    try:
        parts = urlsplit((settings.endpoint or "").strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise InputError(f"The endpoint must be a URL, {_EXAMPLE}.")
    path = parts.path.rstrip("/")
    if parts.query or parts.fragment or path.endswith("/completions"):
        raise InputError(
            f"The endpoint must be the API's root, {_EXAMPLE}, with nothing after it. "
            f"A key goes in the variable {settings.api_key_env}."
        )
    key = _key(settings.api_key_env)
    secrets, headers = [key], {"Authorization": f"Bearer {key or 'none'}"}
    headers |= {header: os.environ[name] for header, name in _ACCOUNT.items() if os.getenv(name)}
    if parts.username or parts.password:
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        token = base64.b64encode(f"{user}:{password}".encode()).decode()
        secrets += [token, password or user]
        headers["Authorization"] = f"Basic {token}"
    url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
    return Address(url, headers, tuple(secrets))


def _key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not key and variable != BackendSettings.api_key_env:
        # Not named in the message, in case the key itself was typed here.
        raise InputError("The environment variable that should hold the API key is not set.")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"The key in {variable} has a character that HTTP cannot carry.")
    return key
