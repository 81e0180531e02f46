"""`emdash-guard evaluate`."""

from typing import Annotated

import typer

from emdash_guard.cli import model_options as shared
from emdash_guard.cli.showing import HtmlOption, show
from emdash_guard.mining.options import Asking


def evaluate(
    model: shared.Model,
    circuit: shared.CircuitFile,
    controls: Annotated[
        bool, typer.Option(help="Also run the controls, which take about 15 times as long.")
    ] = True,
    prompts: shared.Prompts = None,
    text: shared.OrdinaryText = None,
    samples: Annotated[int, typer.Option(min=1, help="Responses to each prompt.")] = 1,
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
) -> None:
    """Measure what a circuit removes and what it costs, on held-out prompts, beside controls."""
    from emdash_guard.steering.circuit import load_circuit

    loaded = load_circuit(circuit)
    markers = loaded.find_markers()
    asking = Asking.of(loaded).but(
        max_tokens=max_tokens,
        system=system,
        reasoning_effort=reasoning_effort,
        reasoning_tokens=reasoning_tokens,
    )
    with shared.narrating() as say:
        say(f"Loading {model}")
        from emdash_guard.mining.evaluation.evaluate import Evaluator
        from emdash_guard.mining.subject import load_subject
        from emdash_guard.model.checkpoint import find_checkpoint
        from emdash_guard.report.evaluation import evaluation_page
        from emdash_guard.steering.fit import require_steerable

        evaluator = Evaluator(asking, prompts, text, samples)
        checkpoint = find_checkpoint(model, trust_remote_code=trust_remote_code)
        require_steerable(loaded, checkpoint, other_weights=other_weights)
        subject = load_subject(
            checkpoint,
            markers,
            loaded.contrast,
            device=device,
            dtype=dtype,
            cache=shared.cache_in(cache),
        )
        evaluation = evaluator.evaluate(subject, loaded, model, with_controls=controls)
    data = evaluation.model_dump_json(indent=2) if as_json else None
    show(evaluation_page(evaluation), data, html)
