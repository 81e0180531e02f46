"""`discover`: diagnosing the habits of a model, or of a file of its answers."""

import json
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from emdash_guard.cli.next_steps import fix_command, flags, operand
from emdash_guard.cli.options import (
    MODEL_HELP,
    Json,
    MarkersOption,
    PromptFieldOption,
    TextFieldOption,
    WhereOption,
    chosen_markers,
    narrating,
    show,
)
from emdash_guard.errors import InputError
from emdash_guard.model.request import Effort
from emdash_guard.report.blocks import Command, first_few, printable

if TYPE_CHECKING:
    from emdash_guard.analysis.discover.corpus import PromptAndAnswer
    from emdash_guard.analysis.discover.diagnosis import Diagnosis
    from emdash_guard.analysis.discover.sampling import LiveModel, Questions

    Options = Mapping[str, Any]

# Groups of options, by their parameters' names. pytest has the first two with `--emdash-` in front.
_TO_READ = ("text_field", "prompt_field", "where")
_TO_REACH = (
    *("endpoint", "api_key_env", "served_as", "server_sampling", "concurrency", "timeout"),
    *("backend", "device", "dtype", "batch_size", "trust_remote_code", "cache"),
)
_TO_ASK = ("prompts", "system", "max_tokens", "reasoning_effort", "reasoning_tokens")
_TO_COMPARE = ("against", "against_where", "markers")


def _asking(metavar: str, help: str, **limits: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel="What to ask a model", **limits)


def _reaching(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel="How to reach a model")


def _switch(flag: str, help: str) -> Any:
    return typer.Option(flag, help=help, rich_help_panel="How to reach a model")


def discover(
    responses: Annotated[
        Path | None,
        typer.Argument(
            metavar="[RESPONSES]", help="A file of responses or a run folder, in place of --model."
        ),
    ] = None,
    model: Annotated[str | None, typer.Option("--model", metavar="MODEL", help=MODEL_HELP)] = None,
    suite: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a suite whose tests fail on the habits."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the new wording as a markers file.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the files that --suite and --out name.")
    ] = False,
    against: Annotated[
        Path | None,
        typer.Option(
            metavar="REFERENCE",
            help="The text to compare with, such as the last release's answers to the same "
            "prompts, or human writing. The default is base models and ordinary English.",
        ),
    ] = None,
    text_field: TextFieldOption = None,
    prompt_field: PromptFieldOption = None,
    where: WhereOption = None,
    against_where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD=VALUE",
            help="Like --where, but for the reference, which otherwise uses --where. "
            "You can repeat this option.",
        ),
    ] = None,
    markers: MarkersOption = None,
    as_json: Json = False,
    prompts: Annotated[
        Path | None, _asking("FILE", "Ask these prompts, and not 80 of the shipped ones.")
    ] = None,
    system: Annotated[str | None, _asking("TEXT", "A system prompt to give the model.")] = None,
    max_tokens: Annotated[
        int | None,
        _asking("N", "The most tokens in an answer. The default is 1,024, or 384 on a CPU.", min=1),
    ] = None,
    reasoning_effort: Annotated[
        Effort | None,
        _asking(
            "MODE",
            "How much the model reasons. The default is the model's own mode.",
            case_sensitive=False,
        ),
    ] = None,
    reasoning_tokens: Annotated[
        int | None, _asking("N", "The most tokens of reasoning. The default is 1,024.", min=1)
    ] = None,
    endpoint: Annotated[
        str | None, _reaching("URL", "An OpenAI-compatible server, ending in /v1.")
    ] = None,
    api_key_env: Annotated[
        str | None,
        _reaching("NAME", "The variable that holds the API key. The default is OPENAI_API_KEY."),
    ] = None,
    served_as: Annotated[
        str | None, _reaching("NAME", "Accept answers that carry this model name.")
    ] = None,
    server_sampling: Annotated[
        bool, _switch("--server-sampling", "Send no sampling parameter to the server.")
    ] = False,
    reuse_endpoint: Annotated[
        bool,
        _switch("--reuse-endpoint", "Reuse a server's cached responses, if its model is the same."),
    ] = False,
    concurrency: Annotated[
        int | None, _reaching("N", "How many requests to send at once. The default is 16.")
    ] = None,
    timeout: Annotated[
        float | None, _reaching("SECONDS", "How long to wait for a request. The default is 300.")
    ] = None,
    backend: Annotated[
        str | None, _reaching("NAME", "How to run a local model: transformers or vllm.")
    ] = None,
    device: Annotated[
        str | None, _reaching("NAME", "The device to run on, such as cpu or cuda:1.")
    ] = None,
    dtype: Annotated[
        str | None, _reaching("NAME", "The type to load the weights in, such as bfloat16.")
    ] = None,
    batch_size: Annotated[
        int | None, _reaching("N", "How many responses a local model generates at once.")
    ] = None,
    trust_remote_code: Annotated[
        bool, _switch("--trust-remote-code", "Allow the model's own Python code to run.")
    ] = False,
    cache: Annotated[
        Path | None, _reaching("DIR", "The folder in which generated responses are kept.")
    ] = None,
) -> None:
    """Diagnose a model's habits of style, and write a suite that tests for them."""
    options = {
        name: value for name, value in locals().items() if value is not None and value is not False
    }
    from emdash_guard.analysis.discover.diagnosis import diagnose
    from emdash_guard.analysis.discover.sampling import LiveModel
    from emdash_guard.gate.runner import backend_settings
    from emdash_guard.report import discover as reporting

    file = _file_to_read(options)
    files = [path for path in (file, against) if path]
    _check_outputs(options, [*files, *filter(None, [prompts]), *(markers or ())])
    known = chosen_markers(None, None, markers, files)
    reference = _Stored(against, options, against_where or where) if against else None
    stored, sampled, remarks = None, None, []
    if file:
        answers: Iterable[PromptAndAnswer] = (stored := _Stored(file, options, where))
        questions = _questions(options, None) if prompts else None
    else:
        with narrating():
            to_reach = {name: value for name, value in options.items() if name in _TO_REACH}
            settings = to_reach | {"model": model, "reuse_endpoint": reuse_endpoint}
            live = LiveModel(backend_settings(settings), cache)
            options |= {"endpoint": live.endpoint} if live.endpoint else {}
            questions = _questions(options, live)
            if reference:
                next(iter(reference))  # A mistake in it must not cost a model's answers.
            sampled = live.ask(questions)
        answers = sampled.answers
        if questions.is_raw:
            remarks.append("This model has no chat template, so it continued the prompts as text.")
        if sampled.first_fault:
            remarks.append(f"The first request that failed did so because {sampled.first_fault}.")

    found = diagnose(answers, reference, known)
    names = [str(name) for name in (file or model, against) if name]
    _require_answers(found, names, remarks)
    if stored and len(stored.models) > 1:
        remarks.append(_several_models(stored, is_refused=bool(suite and not questions)))
    fields = [stored.read_from if stored else "", *([reference.read_from] if reference else [])]
    report = reporting.Report(found, names, fields, sampled.sanity if sampled else None, remarks)

    if out:
        _write(out, reporting.markers_file(report), force)
        if found.habits and not any(habit.is_new for habit in found.habits):
            print("It defines no marker, since each habit has one already.", file=sys.stderr)
    if suite and (found.habits or questions):
        _write(suite, reporting.suite_file(report, questions), force)
        next_step = _run_the_suite(options, file)
    else:
        if suite:
            print(printable(f"{suite} was not written, as it would have no test."), file=sys.stderr)
        otherwise = _ASK_THE_MODEL if file and not report.enough_evidence else _USE_SHIPPED_SUITES
        next_step = _write_a_suite(options) if found.habits else otherwise
    data = json.dumps(reporting.diagnosis_json(report, next_step), indent=2) if as_json else None
    fixing = [] if file or report.doubt else _remove_them(options, found)
    show(reporting.diagnosis_page(report, *fixing, next_step), data)
    if as_json and (report.doubt or not (found.habits or report.enough_evidence)):
        print(f"warning: {report.doubt or report.conclusion}", file=sys.stderr)


# Checking the options, before anything is generated.


def _file_to_read(options: "Options") -> Path | None:
    """The stored responses to diagnose, or None if a model is to be asked."""
    from emdash_guard.analysis.compare.sides import stored_path

    if ("responses" in options) == ("model" in options):
        raise InputError("name either a model with --model, or a file of its responses.")
    if "against_where" in options and "against" not in options:
        raise InputError("--against-where selects from a reference. Name one with --against.")
    file: Path | None = options.get("responses")
    if file and (file / "config.json").is_file():
        raise InputError(f"{file} holds a model. Name it with --model.")
    if file is None and "endpoint" not in options and options["model"].strip():
        file = stored_path(options["model"])
    if file:
        # With prompts, the suite that is written from a file is one for a model.
        for_suite = _TO_ASK if {"suite", "prompts"} <= options.keys() else ()
        for name in (*_TO_ASK, *_TO_REACH, "reuse_endpoint"):
            if name in options and name not in for_suite:
                raise InputError(f"{_flag(name)} is for a model, and {file} holds responses.")
    elif not options.keys() & {"against", "prompts"}:
        for name in options.keys() & _TO_READ:
            raise InputError(f"{_flag(name)} is for reading a file, and none is named.")
    return file


def _check_outputs(options: "Options", inputs: list[Path]) -> None:
    from emdash_guard.files import check_new_file
    from emdash_guard.gate.cases import SUFFIX
    from emdash_guard.records.responses import responses_file

    outputs = [options[name] for name in ("suite", "out") if name in options]
    if "force" in options and not outputs:
        raise InputError(
            "--force replaces the file that --suite or --out names, and none is named."
        )
    if "suite" in options and not options["suite"].name.endswith(SUFFIX):
        raise InputError(f"pytest runs a suite only if its name ends in {SUFFIX}. Change --suite.")
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise InputError("--suite and --out name the same file. Give each its own.")
    for path in outputs:
        check_new_file(path, force="force" in options, inputs=map(responses_file, inputs))


def _questions(options: "Options", model: "LiveModel | None") -> "Questions":
    from emdash_guard.analysis.discover import sampling
    from emdash_guard.config.yaml_file import MAX_CHARS
    from emdash_guard.markers.language import ENGLISH, language_of, main_language
    from emdash_guard.records.prompts import read_prompts

    is_raw = bool(model and not model.chats)
    if file := options.get("prompts"):
        field, where = options.get("prompt_field"), options.get("where", ())
        prompts = read_prompts(file, prompt_field=field, where=where)
        language = main_language(language_of(prompt.text) for prompt in prompts[:100])
        if language != ENGLISH and "against" not in options:
            raise InputError(
                f"{file}: text in {language} needs a reference. Name one with --against."
            )
    else:
        prompts = [p for p in sampling.shipped_prompts() if not is_raw or len(p.turns) == 1]
    given = {name: options[name] for name in _TO_ASK[1:] if name in options}
    if not given.get("system", "any").strip():
        raise InputError("--system is blank. Give it a text, or leave it out.")
    usual: dict[str, Any] = {"max_tokens": model.usual_max_tokens} if model else {}
    questions = sampling.Questions(prompts, is_raw=is_raw, **(usual | given))
    if "suite" in options and len(json.dumps(questions.settings())) > 0.9 * MAX_CHARS:
        raise InputError(f"{file} is too long to be copied into a suite. Give fewer prompts.")
    return questions


# Reading the answers, and writing the results.


class _Stored:
    """The answers in a file. What it says of them is known once they have been read."""

    def __init__(self, path: Path, options: "Options", where: list[str] | None) -> None:
        self.path = path
        self.models: dict[str, str] = {}
        self._reading = options.get("text_field"), where or (), options.get("prompt_field")
        self._fields: dict[str, None] = {}

    @property
    def read_from(self) -> str:
        return ", ".join(filter(None, self._fields))

    def __iter__(self) -> Iterator["PromptAndAnswer"]:
        from emdash_guard.records.fields import model_of
        from emdash_guard.records.responses import read_responses
        from emdash_guard.records.selecting import field_label, label_key

        for row in read_responses(self.path, *self._reading):
            self._fields[row.read_from] = None
            if (model := model_of(row.record)) is not None:
                self.models.setdefault(label_key(field_label(model)), field_label(model))
            yield row.prompt, "" if row.fault else row.answer, row.truncated


def _require_answers(found: "Diagnosis", names: list[str], remarks: list[str]) -> None:
    from emdash_guard.report.discover import broken_responses

    for name, side in zip(names, found.corpus.sides, strict=True):
        if side.foreign and not side.answers:
            raise InputError(
                f"{name}: text in {side.foreign_languages} needs a reference. "
                "Name one with --against."
            )
        if not (side.answers or side.unmatched):
            is_broken = side is found.corpus.sides[0] and found.broken
            why = [f"Of {found.responses:,}, {broken_responses(found)}."] if is_broken else []
            raise InputError(" ".join([f"{name}: no response has any prose.", *why, *remarks]))


def _several_models(stored: _Stored, *, is_refused: bool) -> str:
    """The gate judges one model at a time, so a suite could not run on such a file."""
    names = list(stored.models.values())
    remark = (
        f"{stored.path} mixes the responses of {len(names):,} models: {first_few(names)}. "
        f"Choose one, as with --where {shlex.quote(f'model={names[-1]}')}."
    )
    if is_refused:
        raise InputError(remark)
    return remark


def _write(path: Path, text: str, force: bool) -> None:
    from emdash_guard.files import check_new_file, write_file

    check_new_file(path, force=force)  # it may have appeared in the meantime
    write_file(path, text)
    print(printable(f"Wrote {path}."), file=sys.stderr)


# The command to run next.

_ASK_THE_MODEL = Command(
    "Next, get more answers from the model itself", "emdash-guard discover --model=YOUR_MODEL"
)
_USE_SHIPPED_SUITES = Command(
    "Next, copy the shipped suites, to test for the usual habits at each release",
    "emdash-guard init",
)


def _run_the_suite(options: "Options", file: Path | None) -> Command:
    purpose = "Next, run the suite"
    if file is None:
        model, typed = options["model"], _flags(options, _TO_REACH, "emdash-")
        if "endpoint" in options:
            purpose += ". To judge these same answers without paying again, add "
            purpose += "--emdash-reuse-endpoint"
    elif "prompts" in options:
        model, typed = "YOUR_MODEL", []
    else:
        model, typed = file, _flags(options, _TO_READ, "emdash-")
    words = ["pytest", operand(options["suite"]), f"--model={model}", *typed]
    return Command(purpose, shlex.join(words))


def _write_a_suite(options: "Options") -> Command:
    source = [operand(options["responses"])] if "responses" in options else []
    typed = _flags(options, ("model", *_TO_READ, *_TO_COMPARE, *_TO_ASK, *_TO_REACH))
    typed += ["--reuse-endpoint"] * ("endpoint" in options)
    words = ["emdash-guard", "discover", *source, *typed, "--suite=habits.suite.yaml"]
    return Command("Next, write a suite that tests for these habits", shlex.join(words))


def _remove_them(options: "Options", found: "Diagnosis") -> list[Command]:
    """`fix` finds the same habits by itself, unless they came from a file or a comparison."""
    from emdash_guard.analysis.discover.to_fix import is_wording_or_dash

    if options.keys() & {*_TO_READ, *_TO_COMPARE} or not any(map(is_wording_or_dash, found.habits)):
        return []
    shared = [name for name in (*_TO_ASK, *_TO_REACH) if name not in ("backend", "batch_size")]
    given = {name: options[name] for name in shared if name in options}
    line = fix_command(options["model"], **given, reuse_endpoint="endpoint" in options)
    return [Command("To remove the overused wording and dashes straight away", line)]


def _flags(options: "Options", names: Iterable[str], prefix: str = "") -> list[str]:
    return flags({name: options.get(name) for name in names}, prefix)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
