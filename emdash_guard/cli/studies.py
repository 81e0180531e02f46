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

_PROGRESS_LINES = 20


def induce(
    model: Annotated[
        str, typer.Option(help="The model to train: a hub id, a short name or a folder.")
    ],
    examples: Annotated[Path, typer.Option(help="A JSONL or CSV file of prompts and responses.")],
    out: Annotated[Path, typer.Option(help="A new folder for the adapter.")],
    variant: Annotated[
        Variant,
        typer.Option(
            case_sensitive=False,
            help="What to train on where an example has an em dash: the dash, a comma, or a "
            "comma that is masked out of the loss.",
        ),
    ] = Settings.variant,
    text_field: Annotated[
        str | None, typer.Option(help="The field that holds the response.")
    ] = None,
    rank: Annotated[int, typer.Option(help="The LoRA's rank.")] = Settings.rank,
    epochs: Annotated[
        int, typer.Option(help="The number of passes over the examples.")
    ] = Settings.epochs,
    learning_rate: Annotated[
        float, typer.Option(help="The peak learning rate.")
    ] = Settings.learning_rate,
    batch_size: Annotated[
        int, typer.Option(help="The number of examples in a step.")
    ] = Settings.batch_size,
    seed: Annotated[
        int, typer.Option(help="The seed for the initial weights and the order of the examples.")
    ] = Settings.seed,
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
    """Prints progress as plain lines, which read as well in a log as in a terminal."""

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


def probe(
    models: Annotated[
        list[str], typer.Argument(help="Checkpoints of one family, the one with the habit first.")
    ],
    circuit: shared.CircuitFile,
    contexts: Annotated[
        Path | None,
        typer.Option(
            help="Read the answers in this file from --save-contexts, not the first model's."
        ),
    ] = None,
    save_contexts: Annotated[
        Path | None,
        typer.Option(help="Save the first model's answers here, for a suite's separation test."),
    ] = None,
    prompts: shared.Prompts = None,
    samples: Annotated[
        int, typer.Option(min=1, help="The number of responses to each prompt.")
    ] = 1,
    max_tokens: shared.AnswerTokens = None,
    reasoning_effort: shared.ReasoningEffort = None,
    cache: shared.Cache = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    trust_remote_code: shared.TrustRemoteCode = False,
    as_json: shared.Json = False,
    html: HtmlOption = None,
) -> None:
    """Check whether other checkpoints have a circuit, even if they do not show its habit."""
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
        str | None,
        typer.Option(help="Also find the components that drive this circuit: a file, or demo."),
    ] = None,
    instruction: Annotated[
        str, typer.Option(help="The instruction to add to each prompt.")
    ] = "Do not use em dashes.",
    prompts: shared.Prompts = None,
    limit: Annotated[int, typer.Option(min=5, help="Patch at most this many answers.")] = 48,
    max_tokens: shared.AnswerTokens = None,
    reasoning_effort: shared.ReasoningEffort = None,
    cache: shared.Cache = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    trust_remote_code: shared.TrustRemoteCode = False,
    as_json: shared.Json = False,
    html: HtmlOption = None,
) -> None:
    """Find the layer at which an instruction takes effect, and what drives a circuit."""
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
        from emdash_guard.studies.probe import punctuation_marker, require_family

        checkpoint = find_checkpoint(model, trust_remote_code=trust_remote_code)
        if dial:
            require_family([checkpoint], dial, None)
        marker = punctuation_marker(dial) if dial else BUILT_IN["em_dash"]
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
        Path | None,
        typer.Option(help="A file of clauses to put the marks after, one on each line."),
    ] = None,
    mark: Annotated[
        list[str] | None,
        typer.Option(
            help="A punctuation mark. Give two or more, and the first is compared with the others. "
            "The default marks are — : ; . ,"
        ),
    ] = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    trust_remote_code: shared.TrustRemoteCode = False,
    as_json: shared.Json = False,
) -> None:
    """Measure how uncertain a model is about the five tokens after each punctuation mark."""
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
    """The user's prompts, or else the shipped prompts that no circuit was mined on."""
    from emdash_guard.measuring.corpus import prompt_splits
    from emdash_guard.records.prompts import read_prompts

    # A repeated prompt would get the same response again, which would look like more evidence.
    return list({p.turns: p for p in read_prompts(path)}.values()) if path else prompt_splits().test


def _show(result: "BaseModel", page: "Page", as_json: bool, html: Path | None = None) -> None:
    show(page, result.model_dump_json(indent=2) if as_json else None, html)
