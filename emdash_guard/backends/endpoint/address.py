"""Where a server is, and keeping its keys and passwords out of records and messages."""

import base64
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from html.entities import html5
from typing import Any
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
    """Check the endpoint's URL, and read the key. Errors omit the URL, which may hold a key."""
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


_HIDDEN = "[redacted]"
_PIECE = 12


class Redactor:
    """Hides keys and passwords in what a server sends back, however it has escaped them.

    A key such as `ollama` is also an ordinary word, so it is left alone in a model's answer.
    """

    def __init__(self, secrets: Iterable[str]) -> None:
        everywhere, words = [], []
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            if len(secret) < 6 or (secret.isalpha() and len(secret) < 16):
                words.append(_spellings(secret))
                everywhere.append(rf"Bearer{_spellings(' ' + secret)}(?![a-z])")
            else:
                everywhere += map(_spellings, _forms(secret))
        self._secrets = _any_of(everywhere)
        self._words = _any_of([f"(?<![a-z]){word}(?![a-z])" for word in words])

    def data(self, value: Any) -> Any:
        """Text or parsed JSON, with every string made safe to keep."""
        if isinstance(value, dict):
            return {self.data(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.data(item) for item in value]
        if isinstance(value, str) and self._secrets:
            return self._secrets.sub(_HIDDEN, value)
        return value

    def message(self, text: str) -> str:
        """An error message made safe to show. Here a key that is a word is hidden too."""
        text = self.data(text)
        return self._words.sub(_HIDDEN, text) if self._words else text


def _any_of(patterns: list[str]) -> re.Pattern[str] | None:
    return re.compile("|".join(patterns), re.IGNORECASE) if patterns else None


def _forms(secret: str) -> Iterator[str]:
    yield secret
    for offset in range(3):  # Base64 depends on where in a group of three bytes the secret starts.
        whole_groups = secret.encode()[offset:]
        whole_groups = whole_groups[: len(whole_groups) // 3 * 3]
        if len(whole_groups) >= _PIECE:
            yield base64.b64encode(whole_groups).decode()
    if len(secret) >= 2 * _PIECE:  # It may be cut short, or wrapped over two lines.
        yield from (secret[at : at + _PIECE] for at in range(0, len(secret) - _PIECE + 1, _PIECE))


def _spellings(text: str) -> str:
    return "".join(map(_character, text))


def _character(character: str) -> str:
    """A pattern for the character itself, or escaped for JSON, `repr`, Markdown, a URL or HTML."""
    if character.isascii() and character.isalnum():
        literal, names = character, []
    else:
        literal = rf"\\{{0,8}}{re.escape(character)}" + r"|\+" * (character == " ")
        names = [name for name, meaning in html5.items() if meaning == character]
    code = ord(character)
    entity = "|".join([*names, f"#0*{code};", f"#x0*{code:x};"])
    in_url = "".join(f"%(?:25)*{byte:02x}" for byte in character.encode())
    return rf"(?:{literal}|\\{{1,8}}(?:u{code:04x}|x{code:02x})|{in_url}|&(?:amp;)*(?:{entity}))"
