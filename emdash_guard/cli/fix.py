"""`fix`: removing a model's habits with an adapter or, on a server, with a system prompt."""

import math
import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from emdash_guard.cli import options as shared
from emdash_guard.cli.next_steps import fix_command, flags, model_argument, shipping_commands
from emdash_guard.cli.options import HtmlOption, MarkdownOption, show
from emdash_guard.errors import EmdashError, InputError
from emdash_guard.measuring.options import BRIEF, Clock, GenerationSettings
from emdash_guard.model.progress import announce
from emdash_guard.report.blocks import Block, Command, Page, Section, Text
from emdash_guard.steering.lora import USUAL_RANK

if TYPE_CHECKING:
    from emdash_guard.analysis.discover.sampling import LiveModel, Questions
    from emdash_guard.analysis.discover.to_fix import HabitsToFix
    from emdash_guard.fitting.fix import Plan
    from emdash_guard.fitting.from_run import FailedRun
    from emdash_guard.fitting.system_prompt import PromptSearch, SearchInputs
    from emdash_guard.markers.marker import Marker
    from emdash_guard.measuring.fix_record import FixRecord

_SERVER_TOKENS = 256
_DIAGNOSIS_SHARE, _MOST_DIAGNOSED = 0.2, 120
_SPARE_REQUESTS = 0.1
"""The share of --max-requests that is kept for retries, and for finding out how a server works."""


def _for_a_server(metavar: str, help: str, *flag: str, **limits: Any) -> Any:
    panel = "With only a server: find a system prompt"
    return typer.Option(*flag, metavar=metavar, help=help, rich_help_panel=panel, **limits)


def fix(
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help=shared.MODEL_HELP)
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder for the fix.")
    ] = None,
    run: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The folder of a failed run. Its model, its failed habits and its settings are "
            "used.",
        ),
    ] = None,
    marker: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A habit to remove. Repeat the option for more. By default, they are the overused "
            "wording and dashes that discover finds.",
        ),
    ] = None,
    words: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Words or phrases to remove, separated by commas."),
    ] = None,
    markers: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="A markers file. All of its markers are removed, unless --marker names some.",
        ),
    ] = None,
    prompts: shared.Prompts = None,
    minutes: Annotated[
        float | None,
        typer.Option(
            metavar="N", min=0, help="Stop after about this many minutes, with the best fix so far."
        ),
    ] = None,
    plan: Annotated[
        bool,
        typer.Option(
            "--plan", help="Only estimate the time and memory, or the requests to a server."
        ),
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Replace an earlier fix in the same folder.")
    ] = False,
    target: Annotated[
        str | None,
        typer.Option(metavar="SHARE", help="The share of each habit to remove, such as 90%."),
    ] = None,
    budget: shared.Budget = None,
    layers: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="How many of the top layers the adapter changes."),
    ] = None,
    text: shared.OrdinaryText = None,
    questions: shared.Questions = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="The most tokens in each answer. The default is 96, or 256 on a server.",
        ),
    ] = None,
    system: shared.System = None,
    reasoning_effort: shared.ReasoningEffort = None,
    reasoning_tokens: shared.ReasoningTokens = None,
    cache: shared.Cache = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    trust_remote_code: shared.TrustRemoteCode = False,
    html: HtmlOption = None,
    markdown: MarkdownOption = None,
    endpoint: Annotated[
        str | None, _for_a_server("URL", "An OpenAI-compatible server, ending in /v1.")
    ] = None,
    max_requests: Annotated[
        int | None,
        _for_a_server("N", "Send no more requests than this, by making the search smaller.", min=1),
    ] = None,
    api_key_env: Annotated[
        str | None,
        _for_a_server("NAME", "The variable that holds the key. The default is OPENAI_API_KEY."),
    ] = None,
    served_as: Annotated[
        str | None, _for_a_server("NAME", "Accept answers that carry this model name.")
    ] = None,
    server_sampling: Annotated[
        bool, _for_a_server("", "Send no sampling parameter.", "--server-sampling")
    ] = False,
    reuse_endpoint: Annotated[
        bool,
        _for_a_server("", "Reuse cached responses, if the model is the same.", "--reuse-endpoint"),
    ] = False,
    concurrency: Annotated[
        int | None, _for_a_server("N", "How many requests to send at once. The default is 16.")
    ] = None,
    timeout: Annotated[
        float | None,
        _for_a_server("SECONDS", "How long to wait for a request. The default is 300."),
    ] = None,
) -> None:
    """Remove a model's habits with a small adapter, and prove that it does no harm."""
    from emdash_guard.config.markers import choose_markers
    from emdash_guard.fitting.fix_folder import replaceable_files
    from emdash_guard.fitting.from_run import read_failed_run

    clock, gate = Clock(minutes), read_failed_run(run) if run else None
    to_fit = _given(minutes=minutes, target=target, budget=budget, layers=layers, text=text)
    to_load = _given(
        device=device != "auto" and device,
        dtype=dtype != "auto" and dtype,
        trust_remote_code=trust_remote_code,
    )
    to_reach = _given(
        max_requests=max_requests,
        api_key_env=api_key_env,
        served_as=served_as,
        server_sampling=server_sampling,
        reuse_endpoint=reuse_endpoint,
        concurrency=concurrency,
        timeout=timeout,
    )
    on_server = endpoint is not None
    for name in to_fit | to_load if on_server else to_reach:
        use = "fitting an adapter, and not for" if on_server else "a server, so it needs"
        raise InputError(f"{flags({name: True})[0]} is for {use} --endpoint.")
    if system is not None and not system.strip():
        raise InputError("--system is blank. Give it a text, or leave it out.")
    if out:
        replaceable_files(out, force=force)
    elif not plan:
        raise InputError("Name a new folder for the fix with --out.")
    known = gate.known_markers if gate else None
    named = choose_markers(marker or [], words or [], markers or [], known)
    job = _Job(
        model=_model(model, gate, on_server=on_server),
        markers=named or (gate.markers if gate else []),
        gate=gate,
        prompts=prompts,
        questions=tuple(questions or ()),
        asking={
            "max_tokens": max_tokens,
            "system": system,
            "reasoning_effort": reasoning_effort,
            "reasoning_tokens": reasoning_tokens,
        },
        cache=shared.cache_in(cache),
        out=None if plan else out,
        force=force,
    )
    with shared.narrating():
        try:
            if on_server:
                page = _find_system_prompt(job, {"endpoint": endpoint, **to_reach})
            else:
                page = _fit_adapter(job, clock, to_fit, to_load)
        except _NoFixError as ended:
            show(ended.page, None, html, markdown)
            raise typer.Exit(1) from None
        except EmdashError as error:
            # The backends name pytest's options, which this command has without their prefix.
            error.args = (str(error).replace("--emdash-", "--"),)
            raise
    show(page, None, html, markdown)


def _given(**options: Any) -> dict[str, Any]:
    return {
        name: value for name, value in options.items() if value is not None and value is not False
    }


def _model(named: str | None, gate: "FailedRun | None", *, on_server: bool) -> str:
    if named is not None:
        return named
    if gate is None:
        raise InputError("Name the model to fix with --model, or a failed run with --run.")
    if from_run := gate.served_model if on_server else gate.model:
        return from_run
    if on_server:
        raise InputError("That run did not ask a server, so name the server's model with --model.")
    raise InputError(
        "That run had no weights of its own. Name the weights to fix with --model, or find a "
        "system prompt with --endpoint."
    )


@dataclass(frozen=True)
class _Job:
    """What both kinds of fix are given."""

    model: str
    markers: "Sequence[Marker]"
    """There are none if the habits are to be found."""
    gate: "FailedRun | None"
    prompts: Path | None
    questions: tuple[Path, ...]
    asking: Mapping[str, Any]
    """The generation settings, with None for each that the user did not give."""
    cache: Path
    out: Path | None
    """None if only a plan is wanted."""
    force: bool

    @property
    def gate_prompts(self) -> frozenset[str]:
        return self.gate.prompts if self.gate else frozenset()

    def to_diagnose(self, live: "LiveModel") -> "Questions":
        """What `discover` asks, so that its cached answers serve. No test prompt is among them."""
        from emdash_guard.analysis.discover.sampling import Questions, shipped_prompts
        from emdash_guard.measuring.corpus import prompt_splits

        prompts, is_raw = shipped_prompts(), not live.chats
        if self.prompts:
            own = prompt_splits(self.prompts)
            prompts = [*own.train, *own.validation][:_MOST_DIAGNOSED]
        given = {name: value for name, value in self.asking.items() if value is not None}
        given.setdefault("max_tokens", live.usual_max_tokens)
        prompts = [prompt for prompt in prompts if not is_raw or len(prompt.turns) == 1]
        return Questions(prompts, is_raw=is_raw, **given)


class _NoFixError(Exception):
    """The input was sound, but there was nothing to remove or nothing helped."""

    def __init__(self, page: Page) -> None:
        self.page = page


def _chosen(habits: "HabitsToFix") -> "tuple[list[Marker], list[Text]]":
    """The markers, and the sentences that tell the user of the choice."""
    from emdash_guard.report.fix import choice_notes

    notes = [Text(sentence) for sentence in choice_notes(habits)]
    if not habits.chosen:
        advice = Text("To remove a habit all the same, name it with --marker or --words.")
        headline = Text("NO FIX: no habit was found to remove", "unsure")
        raise _NoFixError(Page("No habit found", [Section("", [*notes, advice])], headline))
    for note in notes:
        announce(note.text)
    return [habit.marker for habit in habits.chosen], notes


def _write_beside(folder: Path, record: "FixRecord", suite: str | None, page: Page) -> None:
    from emdash_guard.config.markers import markers_yaml
    from emdash_guard.files import write_file
    from emdash_guard.fitting.fix_folder import MARKERS_FILE, REPORT_FILE, SUITE_FILE
    from emdash_guard.report.html import write_page

    write_page(folder / REPORT_FILE, page)
    if suite:
        write_file(folder / SUITE_FILE, suite)
    if record.markers:
        own = [marker for marker in record.find_markers() if marker.name in record.markers]
        write_file(folder / MARKERS_FILE, markers_yaml(own, "The habits that are not built in."))


def _plan_page(headline: str, notes: Sequence[str]) -> Page:
    return Page("The plan", [Section("", list(map(Text, notes)))], Text(headline))


# With the weights: an adapter.


def _fit_adapter(
    job: _Job, clock: Clock, to_fit: Mapping[str, Any], to_load: Mapping[str, Any]
) -> Page:
    from emdash_guard.config.markers import definitions_of
    from emdash_guard.fitting.fix_folder import new_fix
    from emdash_guard.measuring.fix_record import FixRecord
    from emdash_guard.measuring.options import FixOptions
    from emdash_guard.model.checkpoint import find_checkpoint
    from emdash_guard.model.placement import place

    shares = {k: shared.share_of(f"--{k}", to_fit[k]) for k in ("budget", "target") if k in to_fit}
    options = FixOptions(
        prompts=job.prompts,
        text=to_fit.get("text"),
        gate_prompts=job.gate_prompts,
        generation=(job.gate.generation if job.gate else BRIEF).but(**job.asking),
        questions=job.questions,
        layers=to_fit.get("layers"),
        **shares,
    )
    placing = {name: to_load.get(name, "auto") for name in ("device", "dtype")}
    place(**placing)
    shared.use_huge_pages()
    checkpoint = find_checkpoint(job.model, trust_remote_code="trust_remote_code" in to_load)
    if job.out and checkpoint.adapter and job.out.resolve() == checkpoint.adapter.resolve():
        raise InputError(f"{job.out} is the model to fix. Name a new folder in --out.")

    from emdash_guard.fitting.fix import TOKENS_IN_A_FIT, Fixer, plan
    from emdash_guard.measuring.studied_model import load_studied_model
    from emdash_guard.model.saving import own_tokenizer
    from emdash_guard.report.evaluation import adapter_page, aimed_changes
    from emdash_guard.report.fix import suite_file
    from emdash_guard.steering.lora import Lora

    earlier = Lora.read(checkpoint.adapter) if checkpoint.adapter else Lora({})
    fixer, planned = Fixer(options, clock), plan(checkpoint, options, **placing)
    minutes = to_fit.get("minutes")
    if not (out := job.out):
        return _adapter_plan(job, planned, minutes)
    announce(_estimate(job, planned, minutes))
    markers, notes = list(job.markers), list[Text]()
    if not markers:
        share = _DIAGNOSIS_SHARE * (1 if minutes is None else minutes / planned.minutes)
        markers, notes = _diagnose_weights(job, to_load, share * TOKENS_IN_A_FIT)

    announce(f"Loading {job.model}")
    studied = load_studied_model(checkpoint, markers, cache=job.cache, **placing)
    with shared.returning_memory():
        lora, fitted = fixer.fix(studied, job.model, earlier.rank)
    whole, name = earlier + lora, model_argument(out)
    sides = {"model": name, "base": job.model, "edit": "adapter"}
    evaluation = fitted.evaluation.model_copy(update=sides)

    generation = options.generation
    if not studied.loaded.tokenizer.chat_template:
        generation = generation.but(format="raw")
    prompts = fixer.held_out_prompts[: evaluation.responses]
    suite, doubts = suite_file(markers, aimed_changes(evaluation), prompts, generation)
    notes += [*_adapter_notes(job, whole.saved_rank, is_sum=bool(earlier)), *doubts]
    following = _adapter_commands(job, name, to_load, has_suite=bool(suite))
    page = adapter_page(fitted.model_copy(update={"evaluation": evaluation}), notes, following)
    record = FixRecord(
        edit="adapter",
        model=checkpoint.lasting_name,
        is_on_adapter=bool(checkpoint.adapter),
        habits=[marker.name for marker in markers],
        markers=definitions_of(markers),
        generation=options.generation,
        figures=fitted.held_out() | fitted.model_dump(exclude={"evaluation"}),
    )
    with new_fix(out, record, force=job.force) as folder:
        whole.completed(studied.loaded.model).save(folder, *checkpoint.lasting_base)
        for file in own_tokenizer(checkpoint):
            shutil.copyfile(file, folder / file.name)
        _write_beside(folder, record, suite, page)
    announce(f"Wrote the adapter, its suite and report.html to {out}")
    return page


def _diagnose_weights(
    job: _Job, to_load: Mapping[str, Any], tokens: float
) -> "tuple[list[Marker], list[Text]]":
    from emdash_guard.analysis.discover.sampling import LiveModel
    from emdash_guard.analysis.discover.to_fix import habits_to_fix
    from emdash_guard.backends.base import BackendSettings
    from emdash_guard.backends.generate import ResponseGenerator

    # vLLM would take most of a GPU's memory, which the fitting needs next.
    live = LiveModel(BackendSettings(job.model, "transformers", **to_load), job.cache)
    with closing(ResponseGenerator(live.backend, job.cache)) as generator:
        return _chosen(habits_to_fix(live, generator, job.to_diagnose(live), tokens))


def _estimate(job: _Job, planned: "Plan", minutes: float | None) -> str:
    usual = planned.minutes * (1 if job.markers else 1 + _DIAGNOSIS_SHARE)
    rounded = max(round(usual if minutes is None else minutes), 1)
    return (
        f"Fixing {job.model} should take about {rounded:,} minute{'s' * (rounded > 1)} and "
        f"{planned.gigabytes:.1f} GB of memory on {planned.device}."
    )


def _adapter_plan(job: _Job, planned: "Plan", minutes: float | None) -> Page:
    notes = ["This is a rough estimate from the model's size. Nothing was loaded or written."]
    if not job.markers:
        notes.append("It includes finding the habits, which takes no time after `discover`.")
    if minutes is None:
        notes.append("--minutes sets a limit, and `fix` then writes the best adapter so far.")
    elif minutes < planned.minutes:
        usual = math.ceil(planned.minutes)
        notes.append(f"Without --minutes it would take about {usual:,}, and may remove more.")
    return _plan_page(_estimate(job, planned, minutes), notes)


def _adapter_notes(job: _Job, rank: int, *, is_sum: bool) -> list[Text]:
    notes = []
    if is_sum:
        notes.append(Text(f"The new adapter includes {job.model}, so use it in place of that one."))
    if rank > USUAL_RANK:
        flag = f"--max-lora-rank {rank}"
        notes.append(Text(f"Its rank is {rank}, so `vllm serve` needs {flag}.", "unsure"))
    return notes


def _adapter_commands(
    job: _Job, name: str, to_load: Mapping[str, Any], *, has_suite: bool
) -> list[Command]:
    from emdash_guard.fitting.fix_folder import SUITE_FILE

    commands, gate = [], job.gate
    on_it = [f"--model={name}", *flags(to_load, "emdash-")]
    if gate and (gate.model or gate.served_model):
        again = shlex.join(["pytest", *gate.suites, *on_it])
        commands.append(Command("To run the gate that failed again", again))
    if has_suite:
        line = shlex.join(["pytest", f"{name}/{SUITE_FILE}", *on_it])
        commands.append(Command("To check that the gains hold", line))
    return [*commands, *shipping_commands(name, trust_remote_code="trust_remote_code" in to_load)]


# With only a server: a system prompt.


def _find_system_prompt(job: _Job, to_reach: Mapping[str, Any]) -> Page:
    from emdash_guard.analysis.discover.sampling import LiveModel
    from emdash_guard.analysis.discover.to_fix import habits_to_fix
    from emdash_guard.backends.base import BackendSettings, CapError
    from emdash_guard.backends.generate import ResponseGenerator
    from emdash_guard.fitting.system_prompt import SearchInputs, find_system_prompt
    from emdash_guard.harm.ability import read_questions
    from emdash_guard.measuring.corpus import fixing_splits

    settings = BackendSettings(job.model, **to_reach)
    live = LiveModel(settings, job.cache)
    # A run's answers are cut short to fit an adapter quickly, and a server needs no such cut.
    usual = replace(
        job.gate.generation if job.gate else GenerationSettings(), max_tokens=_SERVER_TOKENS
    )
    splits = fixing_splits(job.prompts, job.gate_prompts)
    own = list(map(read_questions, job.questions))
    inputs = SearchInputs.of(splits.validation, splits.test, usual.but(**job.asking), own)
    to_diagnose = None if job.markers else job.to_diagnose(live)
    first = len(to_diagnose.prompts) if to_diagnose else 0

    if cap := settings.max_requests:
        inputs = inputs.within(int(cap * (1 - _SPARE_REQUESTS)) - first)
    requests = first + inputs.most_requests
    if cap and cap < (least := math.ceil(requests / (1 - _SPARE_REQUESTS))):
        raise InputError(f"The smallest search needs --max-requests={least}, and {cap} is too few.")
    tokens = inputs.most_tokens + (first * to_diagnose.max_tokens if to_diagnose else 0)
    cap = cap or 2 * requests
    cost = [
        f"Finding a system prompt sends up to {requests:,} requests to {live.endpoint}.",
        f"The answers take up to {tokens:,} tokens, and any reasoning is extra.",
        f"Even with retries, it stops at {cap:,} requests. --max-requests sets that cap.",
    ]
    if job.out is None:
        return _plan_page(cost[0], [*cost[1:], "Nothing was sent or written."])
    announce(" ".join(cost))

    live = LiveModel(replace(settings, max_requests=cap), job.cache)
    markers, notes = list(job.markers), list[Text]()
    with closing(ResponseGenerator(live.backend, job.cache)) as generator:
        try:
            if to_diagnose:
                markers, notes = _chosen(habits_to_fix(live, generator, to_diagnose))
            search = find_system_prompt(generator, markers, inputs)
        except CapError as error:
            raise CapError(
                "The server needed so many retries that the search could not finish within "
                f"{cap:,} requests. The answers so far are kept, so check the server and run "
                "the same command again."
            ) from error
    reused = f", and took {generator.reused:,} answers from the cache" * bool(generator.reused)
    notes.append(Text(f"It sent {generator.spending.requests:,} requests{reused}."))
    notes += [Text(note, "unsure") for note in live.backend.describe()["notes"]]
    kept = {name: to_reach.get(name) for name in ("api_key_env", "served_as", "server_sampling")}
    reach = flags({"endpoint": live.endpoint, **kept}, "emdash-")
    return _write_system_prompt(job, job.out, search, inputs, markers, notes, reach)


def _write_system_prompt(
    job: _Job,
    out: Path,
    search: "PromptSearch",
    inputs: "SearchInputs",
    markers: "Sequence[Marker]",
    notes: list[Text],
    reach: Sequence[str],
) -> Page:
    from emdash_guard.config.markers import definitions_of
    from emdash_guard.files import write_file
    from emdash_guard.fitting.fix_folder import SUITE_FILE, SYSTEM_FILE, new_fix
    from emdash_guard.fitting.system_prompt import with_addition
    from emdash_guard.measuring.fix_record import FixRecord, read_fix
    from emdash_guard.report.fix import suite_file, system_prompt_page

    following: list[Block]
    if search.system and (found := search.confirmation):
        prompts = [with_addition(prompt, found.addition) for prompt in inputs.confirming]
        generation = inputs.generation.but(system=search.system)
        suite, doubts = suite_file(
            markers, found.changes, prompts, generation, is_system_prompt=True
        )
        notes = [*notes, *doubts]
        suite_path = f"{model_argument(out)}/{SUITE_FILE}"
        gate = shlex.join(["pytest", suite_path, f"--model={job.model}", *reach])
        own = "It includes your own." if inputs.generation.system else "Put any of your own first."
        following = [
            Text(f"Send the text of {out / SYSTEM_FILE} as each request's system message. {own}"),
            Command("To check that it still works, whenever the server's model changes", gate),
        ]
    else:
        line = fix_command("WEIGHTS", markers)
        suite, following = None, [Command("If you can get the weights, fit an adapter", line)]
    page = system_prompt_page(search, job.model, markers, notes, following)
    record = FixRecord(
        edit="system prompt",
        model=job.model,
        habits=[marker.name for marker in markers],
        markers=definitions_of(markers),
        generation=inputs.generation,
        figures=search.model_dump(exclude={"confirmation": {"examples"}}),
    )
    if not search.system and (earlier := read_fix(out)) and SUITE_FILE in earlier.files:
        announce(f"The earlier fix in {out} was kept")
        raise _NoFixError(page)
    with new_fix(out, record, force=job.force) as folder:
        if search.system:
            write_file(folder / SYSTEM_FILE, search.system)
        _write_beside(folder, record, suite, page)
    if not search.system:
        announce(f"Wrote report.html to {out}, but no system prompt")
        raise _NoFixError(page)
    announce(f"Wrote {SYSTEM_FILE}, its suite and report.html to {out}")
    return page
