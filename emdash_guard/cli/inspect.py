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
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="The marker to follow. By default, those of the circuit, the fix or the test. "
            "For an adapter, you can repeat this option.",
        ),
    ] = None,
    words: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Follow these words or phrases, as one marker."),
    ] = None,
    markers: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="Follow this file's markers, or those of them that --marker names."
        ),
    ] = None,
    no_base: Annotated[
        bool,
        typer.Option(
            "--no-base", help="Show an adapter without its base model, to explore its neurons."
        ),
    ] = False,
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
    """See token by token why a model wrote a mark, or what an adapter changed."""
    from emdash_guard.backends.base import BackendSettings
    from emdash_guard.backends.endpoint.address import read_address
    from emdash_guard.config.markers import carried_markers, choose_markers
    from emdash_guard.dial.inspection import Inspection, InspectOptions
    from emdash_guard.dial.opening import RunFolder, open_path
    from emdash_guard.model.checkpoint import locate
    from emdash_guard.steering.circuit import load_circuit

    if prompt is not None and not prompt.strip():
        raise InputError("The prompt is empty.")
    opened = open_path(path) if path else None
    if prompt and isinstance(opened, Inspection | RunFolder):
        raise InputError(f"{path} has its own prompts. Leave out --prompt.")
    names_markers = marker or words or markers
    if endpoint and (model or circuit or names_markers or no_base or reasoning_effort):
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
        followed = tuple(choose_markers(marker or (), words or (), markers or (), own))
        if isinstance(opened, Inspection):  # show the model as it was shown then
            no_base = no_base or not opened.setup.base
            followed = followed or opened.setup.habit_markers
        options = replace(
            common, model=model, circuit=mined, markers=followed, with_base=not no_base
        )
        options = replace(options, device=device, dtype=dtype, trust_remote_code=trust_remote_code)
    elif as_json or circuit or names_markers or not isinstance(opened, Inspection):
        raise InputError(
            "Name a model, such as --model demo, or an --endpoint, or open a saved inspection."
        )
    if as_json:
        _print_readings(options, prompt, opened if isinstance(opened, str) else None)
        return
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InputError("The app needs a terminal. Without one, use --prompt TEXT --json.")
    from emdash_tui.app import launch

    launch(options, opened, prompt or "")


def _print_readings(
    options: "InspectOptions | None", prompt: str | None, answer: str | None
) -> None:
    from emdash_guard.dial.inspection import InspectedPassage, Inspection, as_json
    from emdash_guard.dial.opening import generate, load_inspector, require_local

    if not (options and prompt):
        raise InputError("--json needs a --prompt to answer.")
    with shared.narrating():
        inspector = load_inspector(options)
    setup, edits = inspector.setup, inspector.default_edits
    passage = InspectedPassage(request=inspector.request(prompt), edits=edits)
    inspection = Inspection(setup=setup, edits=edits, passage=passage)
    if answer is None:
        generate(inspector, inspection, [], lambda side: side.tokens.extend)
    else:
        local = require_local(inspector, "Reading a text")
        tokens = local.encode(passage.request, answer)
        local.read(setup, passage, tokens, passage.tokens.extend)
    typer.echo(as_json(inspection))
