"""`emdash-guard mine`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from emdash_guard.cli import model_options as shared
from emdash_guard.errors import InputError
from emdash_guard.mining.options import Options, Ranking, Source

if TYPE_CHECKING:
    from emdash_guard.steering.circuit import Circuit


def mine(
    model: shared.Model,
    out: Annotated[Path, typer.Option(help="The circuit file to write.")],
    marker: Annotated[str, typer.Option(help="The punctuation to remove.")] = "em_dash",
    contrast: Annotated[str, typer.Option(help="The punctuation it is chosen over.")] = "comma",
    source: Annotated[
        Source, typer.Option("--from", case_sensitive=False, help="Where the contrast comes from.")
    ] = Options.source,
    ranking: Annotated[
        Ranking,
        typer.Option(case_sensitive=False, help="Effect against damage, gap x push, or gap alone."),
    ] = Options.ranking,
    size: Annotated[
        int | None, typer.Option(min=1, help="Neurons: at most 100 by effect, or else 25.")
    ] = None,
    budget: Annotated[
        str, typer.Option(help="The most that perplexity may rise.")
    ] = f"{Options.budget:.1%}",
    target: Annotated[
        str, typer.Option(help="Stop once this much of the habit is gone.")
    ] = f"{Options.target:.0%}",
    prompts: shared.Prompts = None,
    text: shared.OrdinaryText = None,
    pairs: Annotated[
        Path | None, typer.Option(help="Your own minimal pairs. Implies --from pairs.")
    ] = None,
    samples: Annotated[
        int, typer.Option(min=1, help="The most samples of a prompt, in search of decisions.")
    ] = Options.samples,
    max_tokens: shared.MaxTokens = Options.max_tokens,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    trust_remote_code: shared.TrustRemoteCode = False,
) -> None:
    """Find the neurons behind a punctuation habit, and write them as a circuit."""
    options = Options(
        source=Source.PAIRS if pairs else source,
        ranking=ranking,
        prompts=prompts,
        text=text,
        pairs=pairs,
        max_tokens=max_tokens,
        samples=samples,
        size=size,
        budget=_share("--budget", budget),
        target=_share("--target", target),
    )
    _require_writable(out, force)
    with shared.narrating() as say:
        say(f"Loading {model}")
        from emdash_guard.mining.mine import Miner
        from emdash_guard.mining.subject import load_subject
        from emdash_guard.model.checkpoint import find_checkpoint
        from emdash_guard.steering.circuit import save_circuit

        miner = Miner(options, say)
        checkpoint = find_checkpoint(model, trust_remote_code=trust_remote_code)
        subject = load_subject(checkpoint, marker, contrast, device=device, dtype=dtype)
        circuit = miner.mine(subject, model)
        save_circuit(circuit, out)
        say(f"Wrote {out}")
    typer.echo(_summary(circuit))


def _share(flag: str, typed: str) -> float:
    try:
        value = float(typed.removesuffix("%")) / (100 if typed.endswith("%") else 1)
    except ValueError:
        value = 0
    if not 0 < value <= 1:
        raise InputError(f"{flag} takes a share above 0, like 2% or 0.02, not '{typed}'.")
    return value


def _require_writable(out: Path, force: bool) -> None:
    """Found out now, and not after the minutes that mining takes."""
    if out.is_dir() or (out.exists() and not force):
        raise InputError(f"{out} exists. Name a new file, or replace a circuit with --force.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from error


def _summary(circuit: "Circuit") -> str:
    figures = circuit.evidence["held_out"]
    before, after, rise = (figures[k] for k in ("marks_before", "marks_after", "perplexity_rise"))
    removed = f" ({1 - after / before:.0%} fewer)" if before else ""
    dial = circuit.dial
    return "\n".join(
        [
            f"{len(circuit.neurons)} neurons. On held-out prompts and text:",
            f"  {circuit.marker}: {before} to {after} in {figures['responses']} responses{removed}",
            f"  perplexity: {rise['value']:+.2%} ({rise['low']:+.2%} to {rise['high']:+.2%})",
            f"  dial: unlikely below {dial.low}, likely above {dial.high}, AUC {dial.auc}"
            if dial
            else "  dial: not calibrated, since the model's own responses held too few decisions",
        ]
    )
