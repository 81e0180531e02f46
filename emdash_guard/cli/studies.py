"""The research commands: `induce`, `probe`, `patch` and `entropy`."""

import math
import statistics
import time
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from emdash_guard.cli import options as shared
from emdash_guard.cli.options import HtmlOption, show
from emdash_guard.errors import InputError
from emdash_guard.measuring.options import BRIEF, GenerationSettings
from emdash_guard.studies.recipe import Settings, Variant

if TYPE_CHECKING:
    from pydantic import BaseModel

    from emdash_guard.records.prompts import Prompt
    from emdash_guard.report.blocks import Page
    from emdash_guard.steering.circuit import Circuit

# `emdash-guard induce`.

_PROGRESS_LINES = 20


def induce(
    model: Annotated[str, typer.Option(help="The base: a hub id, a short name or a folder.")],
    examples: Annotated[Path, typer.Option(help="A JSONL or CSV file of prompt and response.")],
    out: Annotated[Path, typer.Option(help="A new folder for the adapter.")],
    variant: Annotated[
        Variant,
        typer.Option(
            case_sensitive=False,
            help="Keep each dash, swap it for a comma, or swap it and mask the comma's loss.",
        ),
    ] = Settings.variant,
    text_field: Annotated[str | None, typer.Option(help="The field of the response.")] = None,
    rank: Annotated[int, typer.Option(help="The LoRA's rank.")] = Settings.rank,
    epochs: Annotated[int, typer.Option(help="Passes over the examples.")] = Settings.epochs,
    learning_rate: Annotated[float, typer.Option(help="The peak rate.")] = Settings.learning_rate,
    batch_size: Annotated[int, typer.Option(help="Examples in a step.")] = Settings.batch_size,
    seed: Annotated[int, typer.Option(help="Fixes the start and the order.")] = Settings.seed,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    trust_remote_code: shared.TrustRemoteCode = False,
) -> None:
    """Fine-tune the em dash habit into a model, as a LoRA, from example responses."""
    with shared.narrating() as say:
        say(f"Loading {model}")
        from emdash_guard.studies import induce as induction

        recipe = induction.induce(
            model,
            examples,
            out,
            Settings(variant, rank, epochs, learning_rate, batch_size, seed),
            text_field=text_field,
            device=device,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            on_step=_Progress(),
        )
    typer.echo(
        f"Trained the {variant} variant on {recipe.example_count:,} examples with "
        f"{recipe.em_dashes:,} em dashes, to a loss of {recipe.epoch_losses[-1]:.2f}.\n"
        f"Use it with --model={out.resolve()}"
    )


class _Progress:
    """Plain lines, which read as well in a log as in a terminal."""

    def __init__(self) -> None:
        self._first_step = 0.0
        self._losses: list[float] = []

    def __call__(self, done: int, total: int, loss: float) -> None:
        self._losses.append(loss)
        if done == 1:
            self._first_step = time.monotonic()
        elif done % math.ceil(total / _PROGRESS_LINES) and done < total:
            return
        line = f"step {done}/{total}  loss {statistics.fmean(self._losses):.2f}"
        if 1 < done < total:
            left = (time.monotonic() - self._first_step) / (done - 1) * (total - done)
            line += f"  {timedelta(seconds=round(left))} left"
        typer.echo(line, err=True)
        self._losses.clear()


# `emdash-guard probe`, `patch` and `entropy`.


def probe(
    models: Annotated[
        list[str], typer.Argument(help="Checkpoints of one family, the one with the habit first.")
    ],
    circuit: shared.CircuitFile,
    contexts: Annotated[
        Path | None, typer.Option(help="Replay these saved contexts, not the first model's.")
    ] = None,
    save_contexts: Annotated[
        Path | None, typer.Option(help="Keep the contexts in this file, for a separation test.")
    ] = None,
    prompts: shared.Prompts = None,
    samples: Annotated[int, typer.Option(min=1, help="Responses to each prompt.")] = 1,
    max_tokens: shared.AnswerTokens = None,
    reasoning_effort: shared.ReasoningEffort = None,
    cache: shared.Cache = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    trust_remote_code: shared.TrustRemoteCode = False,
    as_json: shared.Json = False,
    html: HtmlOption = None,
) -> None:
    """Read a circuit in other checkpoints, at the places where one chose a dash or a comma."""
    from emdash_guard.gate.separation import as_json as contexts_json
    from emdash_guard.gate.separation import load_contexts

    dial, asked = _circuit_with_dial(circuit), _prompts(prompts)
    saved = load_contexts(contexts) if contexts else None
    if saved:
        saved.require_match(dial)
    if save_contexts and not save_contexts.parent.is_dir():
        raise InputError(f"Cannot write {save_contexts}: its folder does not exist.")
    if save_contexts and save_contexts.exists():
        raise InputError(f"{save_contexts} exists. Name a new file, or replay it with --contexts.")
    with shared.narrating() as say:
        say(f"Checking {', '.join(models)}")
        from emdash_guard.files import write_file
        from emdash_guard.report.studies import probe_page
        from emdash_guard.studies.probe import Prober

        generation = GenerationSettings.of(dial).but(
            max_tokens=max_tokens, reasoning_effort=reasoning_effort
        )
        prober = Prober(
            dial, asked, generation, samples, device, dtype, say, shared.cache_in(cache)
        )
        result, used = prober.probe(models, saved, trust_remote_code=trust_remote_code)
    if save_contexts:
        write_file(save_contexts, contexts_json(used))
    _show(result, probe_page(result), as_json, html)


def patch(
    model: shared.Model,
    circuit: Annotated[
        str | None, typer.Option(help="A circuit file, or demo: also find what feeds it.")
    ] = None,
    instruction: Annotated[
        str, typer.Option(help="Added to each prompt.")
    ] = "Do not use em dashes.",
    prompts: shared.Prompts = None,
    limit: Annotated[int, typer.Option(min=5, help="The most half-written answers to patch.")] = 48,
    max_tokens: shared.AnswerTokens = None,
    reasoning_effort: shared.ReasoningEffort = None,
    cache: shared.Cache = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    trust_remote_code: shared.TrustRemoteCode = False,
    as_json: shared.Json = False,
    html: HtmlOption = None,
) -> None:
    """Find the layer at which an instruction takes effect, and what feeds a circuit."""
    if not instruction.strip():
        raise InputError("--instruction is blank, so both runs would be the same.")
    dial, asked = _circuit_with_dial(circuit) if circuit is not None else None, _prompts(prompts)
    with shared.narrating() as say:
        say(f"Loading {model}")
        from emdash_guard.markers.built_in import BUILT_IN
        from emdash_guard.measuring.contrast import MarkChoice
        from emdash_guard.measuring.studied_model import load_studied_model
        from emdash_guard.measuring.transcripts import generate
        from emdash_guard.model.checkpoint import find_checkpoint
        from emdash_guard.report.studies import patch_page
        from emdash_guard.studies import patch as patching
        from emdash_guard.studies.probe import require_family, spelt_marker

        checkpoint = find_checkpoint(model, trust_remote_code=trust_remote_code)
        if dial:
            require_family([checkpoint], dial, None)
        marker = spelt_marker(dial) if dial else BUILT_IN["em_dash"]
        studied = load_studied_model(
            checkpoint, [marker], device=device, dtype=dtype, cache=shared.cache_in(cache)
        )
        choice = MarkChoice(studied, marker, dial.contrast if dial else None)
        say(f"Sampling responses to {len(asked)} prompts")
        generation = (GenerationSettings.of(dial) if dial else BRIEF).but(
            max_tokens=max_tokens, reasoning_effort=reasoning_effort
        )
        written = generate(studied, asked, generation)
        result = patching.patch(choice, model, written, instruction, dial, limit, say)
    _show(result, patch_page(result), as_json, html)


def entropy(
    model: shared.Model,
    contexts: Annotated[
        Path | None, typer.Option(help="Your own clauses to put the marks after, one a line.")
    ] = None,
    mark: Annotated[
        list[str] | None,
        typer.Option(help="Repeat it; the first is compared with the rest. By default — : ; . ,"),
    ] = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    trust_remote_code: shared.TrustRemoteCode = False,
    as_json: shared.Json = False,
) -> None:
    """Measure how open the next five tokens are after each punctuation mark."""
    from emdash_guard.studies.entropy_contexts import MARKS, checked_marks, read_clauses

    marks = checked_marks(mark or MARKS)
    clauses = read_clauses(contexts, marks)
    with shared.narrating() as say:
        say(f"Loading {model}")
        from emdash_guard.model.loading import load_model
        from emdash_guard.report.studies import entropy_page
        from emdash_guard.studies.entropy import measure_entropy

        loaded = load_model(model, device=device, dtype=dtype, trust_remote_code=trust_remote_code)
        say(f"Continuing {len(clauses)} contexts after each of {len(marks)} marks")
        result = measure_entropy(loaded, model, clauses, marks)
    _show(result, entropy_page(result), as_json)


def _circuit_with_dial(name: str) -> "Circuit":
    from emdash_guard.steering.circuit import load_circuit

    circuit = load_circuit(name)
    if not circuit.has_dial:
        raise InputError(f"The circuit {name} has no dial. `emdash-guard mine` calibrates one.")
    return circuit


def _prompts(path: Path | None) -> "list[Prompt]":
    """Of the shipped prompts, those that no circuit was mined on."""
    from emdash_guard.measuring.corpus import prompt_splits
    from emdash_guard.records.prompts import read_prompts

    # A repeated prompt would draw the same sample again, and pass for more evidence.
    return list({p.turns: p for p in read_prompts(path)}.values()) if path else prompt_splits().test


def _show(result: "BaseModel", page: "Page", as_json: bool, html: Path | None = None) -> None:
    show(page, result.model_dump_json(indent=2) if as_json else None, html)
