"""The command-line options."""

import os
from pathlib import Path
from typing import Any

import pytest

ALIAS = "--model"
MODEL = "--emdash-model"

_OPTIONS: dict[str, dict[str, Any]] = {
    "model": {
        "metavar": "MODEL",
        "help": "The model to test: a hub id, a short name, a folder, an adapter, 'demo', or a "
        "file of recorded responses. --model works too, unless another plugin uses that flag.",
    },
    "endpoint": {"metavar": "URL", "help": "An OpenAI-compatible server, ending in /v1."},
    "backend": {
        "metavar": "NAME",
        "help": "How to run the model. The default is the fastest way that the tests allow.",
    },
    "circuit": {
        "metavar": "FILE",
        "help": "Steer with this circuit file, or with 'demo'. For a server's own circuit, give "
        "on, off or a strength.",
    },
    "guard": {
        "metavar": "MODE",
        "nargs": "?",
        "const": "on",
        "help": "Keep dashes out while generating. MODE is ban (the default), redirect or off.",
    },
    "words": {"metavar": "A,B", "action": "append", "help": "Keep these words and phrases out."},
    "markers": {
        "metavar": "FILE",
        "action": "append",
        "help": "Keep this markers file's words out.",
    },
    "marker": {"metavar": "NAME", "action": "append", "help": "Keep this marker's words out."},
    "other-weights": {
        "action": "store_true",
        "help": "Accept a circuit that was mined on other weights.",
    },
    "baseline": {
        "metavar": "RUN",
        "help": "Also fail a test whose habit has risen since this earlier run.",
    },
    "all-samples": {
        "action": "store_true",
        "help": "Take max_samples in every test, and never stop early.",
    },
    "plan": {"action": "store_true", "help": "Say what the run would cost, and send nothing."},
    "max-requests": {
        "metavar": "N",
        "type": int,
        "help": "Send at most N requests. A test that needs more fails.",
    },
    "out": {"metavar": "DIR", "help": "The run folder. Default: emdash-runs/<time>."},
    "cache": {"metavar": "DIR", "help": "Where responses are kept. Default: your user cache."},
    "quick": {
        "action": "store_true",
        "help": "Run a smoke test, with a few short responses for each test.",
    },
    "device": {"metavar": "DEVICE", "help": "For a local model: auto, cpu, cuda, cuda:1..."},
    "dtype": {"metavar": "DTYPE", "help": "For a local model: auto, float32, bfloat16..."},
    "batch-size": {
        "metavar": "N",
        "type": int,
        "help": "How many responses a local model generates at once.",
    },
    "trust-remote-code": {"action": "store_true", "help": "Run the model's own Python code."},
    "api-key-env": {
        "metavar": "NAME",
        "help": "The variable that holds the API key. Default: OPENAI_API_KEY.",
    },
    "concurrency": {
        "metavar": "N",
        "type": int,
        "help": "How many requests to send at once. Default: 16.",
    },
    "timeout": {
        "metavar": "SECONDS",
        "type": float,
        "help": "How long to wait for one request. Default: 300.",
    },
    "reuse-endpoint": {
        "action": "store_true",
        "help": "Reuse a server's cached responses. Use it only if its model has not changed.",
    },
    "served-as": {"metavar": "NAME", "help": "Accept answers that carry this model name."},
    "server-sampling": {
        "action": "store_true",
        "help": "Send no sampling parameter, for a provider that refuses them.",
    },
    "text-field": {"metavar": "F", "help": "In recorded responses, the field with the response."},
    "prompt-field": {"metavar": "F", "help": "In recorded responses, the field with the prompt."},
    "where": {
        "metavar": "F=V",
        "action": "append",
        "help": "Keep the recorded responses whose field F is V. Repeatable.",
    },
}
_ALSO_CONFIGURABLE = ("model", "endpoint")


def add_to(parser: pytest.Parser) -> None:
    group = parser.getgroup("emdash", "style gate for language models (emdash-guard)")
    for name, attributes in _OPTIONS.items():
        group.addoption(f"--emdash-{name}", default=None, **attributes)
    for name in _ALSO_CONFIGURABLE:
        parser.addini(f"emdash_{name}", f"Default for --emdash-{name}.")


def take_model_alias(args: list[str], parser: pytest.Parser) -> None:
    """Rewrite an unclaimed --model. It is never registered, so a later conftest can still."""
    uses = [index for index, arg in enumerate(args) if arg.partition("=")[0] == ALIAS]
    # argparse takes an unknown option for a path if it holds a space, so it is asked without one.
    plain = [arg.replace(" ", "_") if at in uses else arg for at, arg in enumerate(args)]
    if uses and plain[uses[0]] in parser.parse_known_and_unknown_args(plain)[1]:
        for index in uses:
            args[index] = MODEL + args[index].removeprefix(ALIAS)


def value(config: pytest.Config, name: str) -> Any:
    """An option from the command line, or else the environment, or else the config file."""
    given = config.getoption(f"emdash_{name}", None)
    if given is None and name in _ALSO_CONFIGURABLE:
        return os.environ.get(f"EMDASH_{name.upper()}") or config.getini(f"emdash_{name}") or None
    return given


def values(config: pytest.Config) -> dict[str, Any]:
    names = (name.replace("-", "_") for name in _OPTIONS)
    return {name: value(config, name) for name in names}


def path(config: pytest.Config, name: str) -> Path | None:
    given = value(config, name)
    return config.invocation_params.dir / Path(given).expanduser() if given else None


def model(config: pytest.Config) -> str | None:
    name: str | None = value(config, "model")
    return name


def model_path_warning(config: pytest.Config) -> str | None:
    """pytest takes a path after an option it has not met yet for a test path."""
    name, args = model(config), config.invocation_params.args
    if not (name and name in args and Path(name).exists()):
        return None
    if config.inipath or Path(name).resolve().is_relative_to(config.invocation_params.dir):
        return None
    return (
        f"Write {ALIAS}={name} with the '=': without it pytest uses that path to find "
        "the root directory, and may have missed your config file."
    )
