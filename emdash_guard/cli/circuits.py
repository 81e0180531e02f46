"""`mine`: finding a circuit."""

import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from emdash_guard.cli import options as shared
from emdash_guard.cli.next_steps import fix_command
from emdash_guard.cli.options import HtmlOption, MarkdownOption, show
from emdash_guard.errors import InputError
from emdash_guard.measuring.options import (
    BRIEF,
    Clock,
    Options,
    Ranking,
    Source,
    suits_pairs,
)
from emdash_guard.report.blocks import Command

if TYPE_CHECKING:
    from emdash_guard.fitting.from_run import FailedRun
    from emdash_guard.markers.marker import Marker


def mine(
    out: Annotated[Path, typer.Option(help="The circuit file to write.")],
    model: Annotated[str | None, typer.Option(help=shared.MODEL_HELP)] = None,
    run: Annotated[
        Path | None,
        typer.Option(
            help="The folder of a failed run. Its model, its failed markers and its settings are "
            "used."
        ),
    ] = None,
    marker: Annotated[
        list[str] | None,
        typer.Option(help="A habit to remove. Repeat the option for more. The default is em_dash."),
    ] = None,
    words: Annotated[
        list[str] | None, typer.Option(help="Words or phrases to remove, separated by commas.")
    ] = None,
    markers: Annotated[
        list[Path] | None,
        typer.Option(
            help="A markers file. All of its markers are removed, unless --marker names some."
        ),
    ] = None,
    dial: Annotated[
        str | None,
        typer.Option(help="The marker that the circuit's dial reads. By default, the first named."),
    ] = None,
    contrast: Annotated[
        str | None,
        typer.Option(
            help="What the dial reads as 0. The default is comma for punctuation, and else "
            "any_token."
        ),
    ] = None,
    source: Annotated[
        Source,
        typer.Option(
            "--from",
            case_sensitive=False,
            help="Mine on the model's own answers, or on pairs of sentences that differ only by "
            "the mark.",
        ),
    ] = Options.source,
    ranking: Annotated[
        Ranking,
        typer.Option(
            case_sensitive=False,
            help="How to choose neurons. effect weighs what each removes against its damage. "
            "push and gap are simpler rankings, which follow only the dial's marker.",
        ),
    ] = Options.ranking,
    size: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The most neurons to use. The default is 100, and doubles in each later round. "
            "It is 25 with --ranking push or gap.",
        ),
    ] = None,
    budget: shared.Budget = None,
    target: Annotated[
        str, typer.Option(help="The share of each habit to remove.")
    ] = f"{Options.target:.0%}",
    mute_only: Annotated[
        bool, typer.Option("--mute-only", help="Only mute neurons, and do not scale any.")
    ] = False,
    layers: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="How many of the top layers to choose neurons from. The default is a third of "
            "them.",
        ),
    ] = None,
    minutes: Annotated[
        float | None,
        typer.Option(
            min=0, help="Stop after about this many minutes, with the best circuit so far."
        ),
    ] = None,
    prompts: shared.Prompts = None,
    text: shared.OrdinaryText = None,
    questions: shared.Questions = None,
    pairs: Annotated[
        Path | None,
        typer.Option(
            help="Your own pairs of sentences, in the fields mark and contrast. This implies "
            "--from pairs."
        ),
    ] = None,
    samples: Annotated[
        int,
        typer.Option(
            min=1,
            help="The most answers to sample for each prompt, while looking for enough marks.",
        ),
    ] = Options.samples,
    max_tokens: shared.AnswerTokens = None,
    system: shared.System = None,
    reasoning_effort: shared.ReasoningEffort = None,
    reasoning_tokens: shared.ReasoningTokens = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    cache: shared.Cache = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    trust_remote_code: shared.TrustRemoteCode = False,
    html: HtmlOption = None,
    markdown: MarkdownOption = None,
) -> None:
    """Find the neurons behind a model's habits, and write them as a circuit that does no harm."""
    from emdash_guard.fitting.from_run import read_failed_run

    clock, gate = Clock(minutes), read_failed_run(run) if run else None
    model = model or (gate.model if gate else None)
    if not model:
        cause = "That run had no weights of its own" if gate else "There is no --run"
        raise InputError(f"{cause}, so name the weights to mine with --model.")
    chosen = _markers(marker or [], words or [], markers or [], gate)
    for_dial = _dial_marker(chosen, dial)
    if (pairs or source is Source.PAIRS) and not suits_pairs(chosen):
        raise InputError(
            "Minimal pairs work only for a single punctuation mark. Leave out --from and --pairs."
        )
    generation = (gate.generation if gate else BRIEF).but(
        max_tokens=max_tokens,
        system=system,
        reasoning_effort=reasoning_effort,
        reasoning_tokens=reasoning_tokens,
    )
    allowed = shared.share_of("--budget", budget) if budget is not None else None
    wanted = shared.share_of("--target", target)
    _require_writable(out, force)
    shared.use_huge_pages()
    with shared.narrating() as say:
        say(f"Loading {model}")
        from emdash_guard.fitting.mine import Miner
        from emdash_guard.measuring.contrast import MarkChoice
        from emdash_guard.measuring.studied_model import load_studied_model
        from emdash_guard.model.checkpoint import find_checkpoint
        from emdash_guard.report.evaluation import mined_page
        from emdash_guard.steering.circuit import save_circuit

        checkpoint = find_checkpoint(model, trust_remote_code=trust_remote_code)
        if (packed := checkpoint.quantisation == "mxfp4") and not mute_only:
            say("Neurons will only be muted, because MXFP4 weights cannot hold a scale")
        options = Options(
            source=Source.PAIRS if pairs else source,
            ranking=ranking,
            prompts=prompts,
            text=text,
            pairs=pairs,
            gate_prompts=gate.prompts if gate else frozenset(),
            generation=generation,
            samples=samples,
            size=size,
            mute_only=mute_only or packed,
            layers=layers,
            budget=allowed,
            target=wanted,
            questions=tuple(questions or ()),
        )
        miner = Miner(options, clock)
        studied = load_studied_model(
            checkpoint, chosen, device=device, dtype=dtype, cache=shared.cache_in(cache)
        )
        circuit, mined = miner.mine(studied, model, MarkChoice(studied, for_dial, contrast))
        save_circuit(circuit, out)
        say(f"Wrote {out}")
    named = mined.evaluation.model_copy(update={"circuit_name": str(out)})
    following = _next_command(model, out, options, gate)
    habits = {"marker": marker, "words": words, "markers": markers, "run": run}
    asked = {"prompts": prompts, "system": system, "reasoning_effort": reasoning_effort}
    fix = fix_command(model, [] if any(habits.values()) else chosen, **habits, **asked)
    page = mined_page(circuit, mined.model_copy(update={"evaluation": named}), following, fix)
    show(page, None, html, markdown)


def _next_command(model: str, out: Path, options: Options, gate: "FailedRun | None") -> Command:
    if gate:
        return Command("To gate the result", gate.command(model, out))
    files = {
        "--prompts": [options.prompts],
        "--text": [options.text],
        "--questions": options.questions,
    }
    own = [f"{flag}={path}" for flag, paths in files.items() for path in paths if path]
    own += [f"--budget={options.budget * 100:g}%"] if options.budget else []
    command = ["emdash-guard", "evaluate", f"--model={model}", f"--circuit={out}", *own]
    return Command("To get the before-and-after page", shlex.join([*command, "--html=page.html"]))


def _markers(
    names: Sequence[str], words: Sequence[str], files: Sequence[Path], gate: "FailedRun | None"
) -> "list[Marker]":
    """The markers that the flags name, or else those that failed the run, or else the em dash."""
    from emdash_guard.config.markers import choose_markers
    from emdash_guard.markers.built_in import BUILT_IN

    chosen = choose_markers(names, words, files, gate.known_markers if gate else None)
    return chosen or (gate.markers if gate else [BUILT_IN["em_dash"]])


def _dial_marker(chosen: "Sequence[Marker]", name: str | None) -> "Marker":
    """A circuit removes all of its markers alike, but its dial can read only one."""
    for marker in chosen:
        if name is None or name.casefold() == marker.name.casefold():
            return marker
    names = ", ".join(marker.name for marker in chosen)
    raise InputError(f"--dial takes one of the markers to remove ({names}), not '{name}'.")


def _require_writable(out: Path, force: bool) -> None:
    """Find out now, and not after the minutes that mining takes."""
    if out.is_dir() or (out.exists() and not force):
        raise InputError(f"{out} exists. Name a new file, or replace a circuit with --force.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from error
