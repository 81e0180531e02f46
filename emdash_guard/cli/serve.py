"""`emdash-guard serve` and `emdash-guard verify`."""

import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from emdash_guard.cli.options import MODEL_HELP, TrustRemoteCode, narrating
from emdash_guard.errors import InputError


def serve(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    vllm_arguments: Annotated[
        list[str] | None,
        typer.Argument(help="Arguments to pass on to `vllm serve`. Put them after --."),
    ] = None,
    circuit: Annotated[
        str | None, typer.Option(help="The circuit to apply: a file that `mine` wrote, or demo.")
    ] = None,
    adapter: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=DIR",
            help="Also serve this LoRA adapter, to requests that give NAME as their model. Repeat "
            "it for several.",
        ),
    ] = None,
    guard: Annotated[
        str,
        typer.Option(
            help="The default guard against dashes: ban, redirect (to a comma) or off. A request "
            "can choose another."
        ),
    ] = "off",
    words: Annotated[
        list[str] | None,
        typer.Option(help="Words and phrases to keep out of answers, separated by commas."),
    ] = None,
    markers: Annotated[
        list[Path] | None, typer.Option(help="Keep the words in this markers file out of answers.")
    ] = None,
    marker: Annotated[
        list[str] | None,
        typer.Option(help="Keep this marker's words out of answers, for example stock_words."),
    ] = None,
    dial: Annotated[
        bool | None,
        typer.Option(
            help="Let requests ask for the dial, which shows how active the circuit is at each "
            "token. This is the default, except with --always-on."
        ),
    ] = None,
    always_on: Annotated[
        bool,
        typer.Option(
            "--always-on", help="Write the circuit into the weights. No request can turn it off."
        ),
    ] = False,
    other_weights: Annotated[
        bool,
        typer.Option(
            "--other-weights",
            help="Use the circuit and the adapters even if they were made for different weights.",
        ),
    ] = False,
    trust_remote_code: TrustRemoteCode = False,
    print_only: Annotated[
        bool, typer.Option("--print", help="Print the `vllm serve` command, and start nothing.")
    ] = False,
) -> None:
    """Start vLLM's OpenAI-compatible server, with adapters, a circuit or the guard."""
    from emdash_guard.backends.vllm import launch
    from emdash_guard.backends.vllm.adapters import NamedAdapter
    from emdash_guard.config.markers import choose_markers
    from emdash_guard.steering.steering import Steering

    own, adapters = vllm_arguments or [], [NamedAdapter.parse(typed) for typed in adapter or ()]
    listed = choose_markers(marker or (), words or (), markers or ())
    steering = Steering.parse(
        circuit, guard, other_weights=other_weights, always_on=always_on, words=listed
    )
    steering.require_own_circuit()
    has_dial = steering.circuit is not None and steering.circuit.has_dial
    if dial and not has_dial:
        raise InputError("--dial needs a --circuit that has a dial. `emdash-guard mine` makes one.")
    if dial or (dial is None and has_dial and not always_on and launch.allows_a_dial(own)):
        steering = replace(steering, dial="full")
    launch.check_own_arguments(own, steering)
    if not print_only:
        launch.require_vllm()
    with narrating():
        command = launch.serve_command(
            model, steering, own, adapters=adapters, trust_remote_code=trust_remote_code
        )
    if print_only:
        print(shlex.join(command))
        return
    # vLLM replaces this process, so it gets the signals and sets the exit status.
    arguments = [sys.executable, "-m", "vllm.entrypoints.cli.main", *command[1:]]
    os.execve(sys.executable, arguments, launch.environment(own))


def verify(
    endpoint: Annotated[str, typer.Argument(help="The server's URL, ending in /v1.")],
    api_key_env: Annotated[
        str, typer.Option(help="The environment variable that holds the server's API key.")
    ] = "OPENAI_API_KEY",
) -> None:
    """Check that a running server really steers, by sending it test requests."""
    import asyncio

    from emdash_guard.backends.base import BackendSettings
    from emdash_guard.backends.endpoint.steering import verify as verify_server

    async def report() -> bool:
        settings, passed = BackendSettings("", endpoint=endpoint, api_key_env=api_key_env), True
        async for check in verify_server(settings):
            print("ok    " if check.passed else "FAILED", check.text, flush=True)
            passed &= check.passed
        return passed

    if not asyncio.run(report()):
        raise typer.Exit(1)
