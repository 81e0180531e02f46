"""`evaluate`: whether an edit harmed a model."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from emdash_guard.cli import options as shared
from emdash_guard.cli.next_steps import fix_command, operand, shipping_commands
from emdash_guard.cli.options import HtmlOption, MarkdownOption, show
from emdash_guard.errors import InputError
from emdash_guard.measuring.options import BRIEF, GenerationSettings
from emdash_guard.report.blocks import Command

if TYPE_CHECKING:
    from emdash_guard.harm.outcome import Evaluation
    from emdash_guard.markers.marker import Marker
    from emdash_guard.model.checkpoint import Checkpoint


def evaluate(
    model: shared.Model,
    circuit: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="A circuit to apply to the model: a file, or a shipped circuit such as demo.",
        ),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="The unedited model, if --model is a quantised or retrained copy of it. An "
            "adapter is compared with its base by default, and a fix with the model that it fixed.",
        ),
    ] = None,
    marker: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A habit that the edit is meant to remove. Repeat the option for more. By "
            "default, they are the circuit's or the fix's, or else the built-in ones that clearly "
            "fell.",
        ),
    ] = None,
    words: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Words or phrases that the edit is meant to remove."),
    ] = None,
    markers: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A markers file with the habits that are meant to go."),
    ] = None,
    budget: shared.Budget = None,
    questions: shared.Questions = None,
    tasks: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B",
            help="Also run these tasks of lm-eval, given by name or as YAML files. This needs "
            "the extra 'tasks'.",
        ),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="Use up to N prompts, N passages, N of the shipped questions and N items of each "
            "task. A small number is quicker, and 1000 uses all that is shipped.",
        ),
    ] = None,
    controls: Annotated[
        bool,
        typer.Option(
            help="Also compare a circuit with controls, such as random neurons. That takes several "
            "times as long."
        ),
    ] = False,
    prompts: shared.Prompts = None,
    text: shared.OrdinaryText = None,
    samples: Annotated[
        int, typer.Option(metavar="N", min=1, help="How many answers to sample for each prompt.")
    ] = 1,
    max_tokens: shared.AnswerTokens = None,
    system: shared.System = None,
    reasoning_effort: shared.ReasoningEffort = None,
    reasoning_tokens: shared.ReasoningTokens = None,
    other_weights: shared.OtherWeights = False,
    cache: shared.Cache = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    trust_remote_code: shared.TrustRemoteCode = False,
    as_json: shared.Json = False,
    html: HtmlOption = None,
    markdown: MarkdownOption = None,
) -> None:
    """Check whether a circuit, an adapter or a changed copy harmed a model. Exits 1 if it did."""
    from emdash_guard.config.markers import choose_markers
    from emdash_guard.measuring.fix_record import read_fix
    from emdash_guard.model.checkpoint import find_checkpoint
    from emdash_guard.steering.circuit import load_circuit

    if controls and (against or not circuit):
        raise InputError("--controls is for a --circuit on its own model, without --against.")
    allowed = shared.share_of("--budget", budget) if budget is not None else None
    loaded = load_circuit(circuit) if circuit is not None else None
    shared.use_huge_pages()
    with shared.narrating():
        edited = find_checkpoint(model, trust_remote_code=trust_remote_code)
        if not (loaded or against or edited.adapter):
            raise InputError(
                f"{model} is not an adapter, so say what to compare it with: give a --circuit to "
                "apply to it, or the model that it was made from with --against."
            )
        fixed = None if loaded else read_fix(edited.adapter)
        made_for = loaded or fixed
        own = {each.name: each for each in made_for.find_markers()} if made_for else {}
        named = choose_markers(marker or [], words or [], markers or [], own)
        habits = list((own | {each.name: each for each in named}).values())
        usual = GenerationSettings.of(loaded) if loaded else fixed.generation if fixed else BRIEF
        generation = usual.but(
            max_tokens=max_tokens,
            system=system,
            reasoning_effort=reasoning_effort,
            reasoning_tokens=reasoning_tokens,
        )
        if fixed and fixed.is_on_adapter and not against:
            against = _fitted_on(fixed.model, model, trust_remote_code)
        from emdash_guard.harm.evaluate import EvaluationOptions, Evaluator
        from emdash_guard.harm.tasks import Tasks
        from emdash_guard.report.evaluation import evaluation_page
        from emdash_guard.steering.circuit import require_steerable

        names = [name.strip() for each in tasks or () for name in each.split(",") if name.strip()]
        options = EvaluationOptions(
            generation=generation,
            prompts=prompts,
            text=text,
            questions=questions or (),
            tasks=Tasks(names, limit=limit, trust_remote_code=trust_remote_code) if tasks else None,
            samples=samples,
            limit=limit,
            budget=allowed,
            device=device,
            dtype=dtype,
            cache=shared.cache_in(cache),
            is_fix=fixed is not None,
        )
        evaluator = Evaluator(options)
        if loaded:
            require_steerable(loaded, edited, other_weights=other_weights)
        if loaded and not against:
            evaluation = evaluator.circuit(edited, loaded, habits, controls=controls)
        else:
            trusted = trust_remote_code
            base = against and find_checkpoint(against, trust_remote_code=trusted)
            evaluation = evaluator.against(edited, base or edited.without_adapter(), loaded, habits)
    evaluation = evaluation.model_copy(update={"circuit_name": circuit})
    data = evaluation.model_dump_json(indent=2) if as_json else None
    following = _next_commands(evaluation, edited, habits, other_weights)
    show(evaluation_page(evaluation, *following), data, html, markdown)
    if evaluation.harm.verdict == "fail":
        raise typer.Exit(1)


def _fitted_on(earlier: str, model: str, trust_remote_code: bool) -> str:
    """Against the bare base, the earlier adapter's own changes would count as the fix's harm."""
    from emdash_guard.model.checkpoint import find_checkpoint

    try:
        find_checkpoint(earlier, trust_remote_code=trust_remote_code)
    except InputError as error:
        raise InputError(
            f"{model} is a fix of the adapter {earlier}, which cannot be found. Name the model to "
            "compare it with in --against."
        ) from error
    return earlier


def _next_commands(
    evaluation: "Evaluation", edited: "Checkpoint", habits: "Sequence[Marker]", other_weights: bool
) -> list[Command]:
    from emdash_guard.fitting.fix_folder import SUITE_FILE

    model, circuit, verdict = evaluation.model, evaluation.circuit_name, evaluation.harm.verdict
    if verdict == "fail":
        purpose = "To remove the same habits within the budget"
        return [Command(purpose, fix_command(evaluation.base, habits))] if habits else []
    if circuit is None:
        own = edited.adapter and edited.adapter / SUITE_FILE
        suite = operand(own) if own and own.is_file() else "suites/"
        gate = Command("To gate this model", shlex.join(["pytest", suite, f"--model={model}"]))
        shipping = shipping_commands(model, trust_remote_code=edited.trust_remote_code)
        return [gate, *shipping] if edited.adapter else [gate]
    flags = ["--model", model, "--circuit", circuit, *["--other-weights"] * other_weights]
    purpose = "To ship it" + ", if you accept what was not shown" * (verdict == "not shown")
    return [Command(purpose, shlex.join(["emdash-guard", "export", *flags, "--out", "steered"]))]
