"""`emdash-guard inspect`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from emdash_guard.cli import options as shared
from emdash_guard.errors import InputError
from emdash_guard.model.request import DEFAULT_SAMPLING

if TYPE_CHECKING:
    from emdash_guard.dial.inspection import InspectOptions


def inspect(
    path: Annotated[
        Path | None, typer.Argument(help="A saved inspection, a run folder or a text file to open.")
    ] = None,
    model: Annotated[str | None, typer.Option(help=shared.MODEL_HELP)] = None,
    endpoint: Annotated[
        str | None,
        typer.Option(help="Use a server that `serve` started. Give its URL, ending in /v1."),
    ] = None,
    api_key_env: Annotated[
        str, typer.Option(help="The environment variable that holds the server's API key.")
    ] = "OPENAI_API_KEY",
    circuit: Annotated[
        str | None,
        typer.Option(help="The circuit to read: a file that `mine` wrote. The demo has its own."),
    ] = None,
    marker: Annotated[
        str | None,
        typer.Option(help="The marker to follow. By default, that of the circuit or the test."),
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="Start by answering this prompt.")] = None,
    system: shared.System = None,
    temperature: Annotated[
        float, typer.Option(min=0, max=100, help="The sampling temperature. 0 is greedy.")
    ] = DEFAULT_SAMPLING.temperature,
    seed: Annotated[int, typer.Option(help="The seed for sampling.")] = 0,
    max_tokens: shared.MaxTokens = 256,
    reasoning_effort: shared.ReasoningEffort = None,
    other_weights: shared.OtherWeights = False,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    trust_remote_code: shared.TrustRemoteCode = False,
    as_json: Annotated[
        bool,
        typer.Option("--json", help="Print the readings for --prompt as JSON, without the app."),
    ] = False,
) -> None:
    """See token by token why a model wrote a mark, and try out what would have stopped it."""
    from emdash_guard.backends.base import BackendSettings
    from emdash_guard.backends.endpoint.address import read_address
    from emdash_guard.config.markers import carried_markers
    from emdash_guard.dial.inspection import Inspection, InspectOptions
    from emdash_guard.dial.opening import RunFolder, open_path
    from emdash_guard.markers.built_in import circuit_marker
    from emdash_guard.model.checkpoint import locate
    from emdash_guard.steering.circuit import load_circuit

    if prompt is not None and not prompt.strip():
        raise InputError("The prompt is empty.")
    opened = open_path(path) if path else None
    if prompt and isinstance(opened, Inspection | RunFolder):
        raise InputError(f"{path} has its own prompts. Leave out --prompt.")
    if endpoint and (model or circuit or marker or reasoning_effort):
        raise InputError(
            "A server has its own model, circuit and reasoning mode. Give --endpoint by itself."
        )
    if endpoint and not isinstance(opened, Inspection | None):
        raise InputError(
            f"Reading {path} needs a local model. Give --model in place of --endpoint."
        )
    model = model or (opened.model if isinstance(opened, RunFolder) else None)
    if not model and (device != "auto" or dtype != "auto" or trust_remote_code):
        raise InputError("--device, --dtype and --trust-remote-code are for a --model.")
    options, sampling = None, replace(DEFAULT_SAMPLING, temperature=temperature)
    common = InspectOptions("", None, other_weights, sampling, max_tokens, seed, system=system)
    common = replace(common, reasoning_effort=reasoning_effort)
    if endpoint:
        url = read_address(BackendSettings("", endpoint=endpoint, api_key_env=api_key_env)).url
        options = replace(common, model=url, endpoint=endpoint, api_key_env=api_key_env)
    elif model:
        locate(model)  # a mistyped name is refused before the app opens
        circuit = circuit or ("demo" if model.strip().casefold() == "demo" else None)
        mined = load_circuit(circuit) if circuit else None
        own = carried_markers(mined.markers) if mined else {}
        followed = circuit_marker(marker, own) if marker else None
        options = replace(common, model=model, circuit=mined, marker=followed)
        options = replace(options, device=device, dtype=dtype, trust_remote_code=trust_remote_code)
    elif as_json or circuit or marker or not isinstance(opened, Inspection):
        raise InputError(
            "Name a model, such as --model demo, or an --endpoint, or open a saved inspection."
        )
    if as_json:
        if not (options and prompt):
            raise InputError("--json needs a --prompt to answer.")
        _print_readings(options, prompt, opened if isinstance(opened, str) else None)
        return
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InputError("The app needs a terminal. Without one, use --prompt TEXT --json.")
    from emdash_tui.app import launch

    launch(options, opened, prompt or "")


def _print_readings(options: "InspectOptions", prompt: str, answer: str | None) -> None:
    from emdash_guard.dial.inspection import InspectedPassage, Inspection, as_json
    from emdash_guard.dial.opening import load_inspector, require_local

    with shared.narrating():
        inspector = load_inspector(options)
    setup, edits = inspector.setup, inspector.default_edits
    passage = InspectedPassage(request=inspector.request(prompt), edits=edits)
    if answer is None:
        inspector.generate(setup, passage, [], passage.tokens.extend)
    else:
        local = require_local(inspector, "Reading a text")
        tokens = local.encode(passage.request, answer)
        local.read(setup, passage, tokens, passage.tokens.extend)
    typer.echo(as_json(Inspection(setup=setup, edits=edits, passage=passage)))
