"""`emdash-guard induce`."""

import math
import statistics
import time
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from emdash_guard.cli import model_options as shared
from emdash_guard.research.induce.recipe import Settings, Variant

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
        from emdash_guard.research.induce import induce as induction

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
