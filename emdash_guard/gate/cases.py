"""From a suite file to its cases, each of which is one test under one decoding."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

from emdash_guard.config.markers import define_markers, read_markers
from emdash_guard.config.values import Loc
from emdash_guard.config.yaml_file import load_yaml, located
from emdash_guard.errors import InputError
from emdash_guard.gate.assertions import Group, tagged
from emdash_guard.gate.result import Scale
from emdash_guard.gate.schema import ASSERTIONS, Decoding, Suite, SuiteSettings, SuiteTest
from emdash_guard.gate.separation import Contexts
from emdash_guard.markers.built_in import find_marker, with_built_in
from emdash_guard.markers.marker import Marker
from emdash_guard.markers.sizes import require_analyser
from emdash_guard.model.request import Effort, Request
from emdash_guard.records.prompts import (
    Message,
    Prompt,
    PromptFile,
    read_prompt_file,
    with_last_user_turn,
)
from emdash_guard.steering.circuit import Circuit

QUICK_PROMPTS = 16
QUICK_TOKENS = 48
HALF = 0.5
_FEWEST_TO_HALVE, _FEWEST_IN_A_HALF = 64, 5


@dataclass(frozen=True)
class Case:
    """One test under one decoding, with its settings, marker and prompts filled in."""

    suite: str
    test: SuiteTest
    """With the suite's settings filled in."""
    decoding_name: str
    decoding: Decoding
    marker: Marker
    groups: list[Group]
    dial: Circuit | None = None
    """The circuit that a dial test reads."""
    is_quick: bool = False
    contexts: Contexts | None = None
    """What a separation test replays, in place of sampling."""
    effort: Effort | None = None
    """The one of the test's reasoning modes that this case asks for."""
    prompts_from: str | None = None
    """Which fields of a data file held the prompts, as a sentence."""
    server_samples: bool = False
    """The server chooses the sampling parameters."""

    @property
    def reads_whole_file(self) -> bool:
        """It has no prompts of its own, and judges every reply in a file of recorded ones."""
        return self.test.prompts is None and not self.contexts

    @property
    def name(self) -> str:
        return f"{self.test.name}[{self.decoding_name}]"

    @property
    def watched(self) -> list[Group]:
        """The groups that are compared with a baseline."""
        return [group for group in self.groups if not group.is_reference]

    @cached_property
    def has_separate_groups(self) -> bool:
        """Several groups are compared with a baseline, and no prompt is in two of them."""
        prompts = [turns for group in self.watched for turns in {p.turns for p in group.prompts}]
        return len(self.watched) > 1 and 0 < len(prompts) == len(set(prompts))

    @property
    def reads_circuit(self) -> bool:
        return self.test.assertion.reading in ("dial", "separation")

    @property
    def scale(self) -> Scale:
        """The kind of figure that is compared with a baseline."""
        if self.test.share or self.test.answers:
            return "share"
        return "reading" if self.test.dial else "rate"

    @property
    def asks_least_reasoning(self) -> bool:
        chooses = self.test.template_args.get("enable_thinking") is True or (
            "reasoning_effort" in self.test.template_args
        )
        return self.test.format == "chat" and self.effort in (None, "none") and not chooses

    def request(self, group: Group, prompt: Prompt, sample: int) -> Request:
        test, messages = self.test, prompt.turns
        if group.instruction:
            messages = with_last_user_turn(messages, f"{prompt.text}\n\n{group.instruction}")
        if test.system and messages[0].role != "system":
            messages = (Message("system", test.system), *messages)
        return Request(
            messages=messages,
            format=test.format,
            sampling=self.decoding.sampling,
            max_tokens=test.max_tokens,
            reasoning_effort=self.effort,
            reasoning_tokens=test.reasoning_tokens,
            template_args=test.template_args,
            seed=test.seed,
            sample=sample,
            dial=self.dial,
        )

    @cached_property
    def rounds(self) -> list[float]:
        """The samples of each prompt after each round. HALF is one sample of half the prompts."""
        decoding, groups = self.decoding, self.groups
        halves = (sum(map(self.is_in_first_half, group.prompts)) for group in groups)
        is_large = sum(len(group.prompts) for group in groups) >= _FEWEST_TO_HALVE
        may_halve = decoding.samples is None and decoding.rounds[-1] > 1 and is_large
        return [HALF] * (may_halve and min(halves) >= _FEWEST_IN_A_HALF) + [*decoding.rounds]

    def is_in_first_half(self, prompt: Prompt) -> bool:
        """Chosen by a hash that is the same in every test, so that they share their responses."""
        return _shuffle_key(prompt)[self.test.seed % 32] % 2 == 0

    def samples_of(self, prompt: Prompt, size: float) -> int:
        return int(self.is_in_first_half(prompt) if size == HALF else size)

    def requests(self, size: float) -> Iterator[Request]:
        """All that it has asked for by the round of this size."""
        for group in self.groups:
            for prompt in group.prompts:
                for sample in range(self.samples_of(prompt, size)):
                    yield self.request(group, prompt, sample)

    def first_requests(self) -> Iterator[Request]:
        """The requests that it is sure to make. None are known if it has to read a circuit."""
        return iter(()) if self.reads_circuit else self.requests(self.rounds[0])

    def with_all_samples(self) -> "Case":
        """One round of `max_samples`, so that a later run can show smaller rises against it."""
        most = self.decoding.rounds[-1]
        return replace(self, decoding=self.decoding.model_copy(update={"samples": most}))

    def with_server_sampling(self) -> "Case":
        """No parameter is sent, so even a greedy test gets sampled text, and is judged as such."""
        most = self.decoding.rounds[-1]
        decoding = Decoding(temperature=1, samples=self.decoding.samples, max_samples=most)
        return replace(self, decoding=decoding, server_samples=True)

    def quick(self) -> "Case":
        """A smoke test: a few prompts, one short sample of each."""
        # A test with many groups gets fewer prompts in each.
        keep = max(2, min(QUICK_PROMPTS, 2 * QUICK_PROMPTS // len(self.groups)))
        return replace(
            self,
            is_quick=True,
            test=self.test.model_copy(
                update={"max_tokens": min(self.test.max_tokens, QUICK_TOKENS)}
            ),
            decoding=self.decoding.model_copy(update={"samples": 1, "max_samples": 1}),
            groups=[
                replace(g, prompts=sorted(g.prompts, key=_shuffle_key)[:keep]) for g in self.groups
            ],
        )


def _shuffle_key(prompt: Prompt) -> bytes:
    """A fixed shuffle, so that tests choose the same prompts and pairs stay together."""
    return hashlib.sha256((prompt.pair or prompt.text).encode()).digest()


# From a suite file to its cases. Every mistake is found here, before any model loads.

Locate = Callable[[Loc, str], InputError]
"""Makes the error for a message about one place in a suite."""


def load_suite(path: Path, *, is_recorded: bool = False) -> list[Case]:
    """`is_recorded` says that the model is a file of responses, so a test needs no prompts."""
    if problem := misnamed(path):
        raise InputError(problem)
    file = load_yaml(path)
    return Resolver(file.validate(Suite), path, file.error, is_recorded).cases()


class Resolver:
    """Fills in each test's settings, marker and prompts."""

    def __init__(self, suite: Suite, path: Path, locate: Locate, is_recorded: bool) -> None:
        self._suite = suite
        self._path = path
        self._locate = locate
        self._read_prompts = cache(read_prompt_file)
        self._is_recorded = is_recorded

    def cases(self) -> list[Case]:
        markers = self._markers()
        cases: list[Case] = []
        for index, test in enumerate(self._suite.tests):
            if any(case.test.name == test.name for case in cases):
                message = f"two tests are named '{test.name}'. Rename one."
                raise self._locate(("tests", index, "name"), message)
            cases += self._cases_of(index, markers)
        return cases

    def _markers(self) -> dict[str, Marker]:
        suite, folder = self._suite, self._path.parent
        with self._at(("markers_file",)):
            included = read_markers(*(folder / name for name in suite.markers_file or ()))
        return with_built_in(define_markers(suite.markers, folder, self._locate, included))

    def _cases_of(self, index: int, markers: Mapping[str, Marker]) -> list[Case]:
        test = self._with_suite_settings(self._suite.tests[index])
        assertion = test.assertion
        with self._at(("tests", index, test.kind, "marker")):
            marker = find_marker(assertion.marker, markers)
        if assertion.per == "morphemes":
            with self._at(("tests", index, test.kind, "per")):
                require_analyser()
        if test.separation:
            return [self._replay_case(index, test, marker)]
        source = self._source(index, test)
        prompts = self._selected(index, test, source.prompts)
        with self._at(("tests", index, test.kind)):
            groups = assertion.groups(prompts)
        with self._at(("tests", index, "dial", "circuit")):
            dial = test.dial.own_circuit(self._path.parent) if test.dial else None
        with self._at_setting(index, "format"):
            modes = _modes(test)
        read = source.read_from and f"Prompts of {test.prompts} were read from {source.read_from}."
        case = partial(Case, self._path.name, test, marker=marker, groups=groups, dial=dial)
        return [
            case(name + suffix, decoding, effort=effort, prompts_from=read)
            for name, decoding in test.decoding.items()
            for suffix, effort in modes.items()
        ]

    def _replay_case(self, index: int, test: SuiteTest, marker: Marker) -> Case:
        assert test.separation
        with self._at(("tests", index, "separation", "contexts")):
            saved = test.separation.own_contexts(self._path.parent)
        with self._at(("tests", index, "separation", "circuit")):
            if dial := test.separation.own_circuit(self._path.parent):
                saved.require_match(dial)
        groups = test.separation.groups([Prompt(prompt=each.prompt) for each in saved.contexts])
        once = Decoding(temperature=0)
        return Case(self._path.name, test, "replay", once, marker, groups, dial, contexts=saved)

    def _with_suite_settings(self, test: SuiteTest) -> SuiteTest:
        given = self._suite.model_fields_set & SuiteSettings.model_fields.keys()
        inherited = given - test.model_fields_set
        return test.model_copy(update={key: getattr(self._suite, key) for key in inherited})

    def _source(self, index: int, test: SuiteTest) -> PromptFile:
        if isinstance(test.prompts, str):
            where = tuple((field, str(value)) for field, value in test.where.items())
            with self._at_setting(index, "prompts"):
                path = self._path.parent / test.prompts
                return self._read_prompts(
                    path,
                    prompt_field=test.prompt_field,
                    where=where,
                    expected_field=test.expected_field if test.answers else None,
                )
        own = self._suite.tests[index].model_fields_set
        for key in ("prompt_field", "where", "expected_field"):
            # A test with a list of its own does not inherit the way to read the suite's file.
            if getattr(test, key) and (key in own or "prompts" not in own):
                option = f" For --model's, use --emdash-{key.replace('_', '-')}."
                hint = "" if key == "expected_field" else option
                with self._at_setting(index, key):
                    raise InputError(f"this needs a file in `prompts:`.{hint}")
        if test.prompts or (self._is_recorded and not test.compliance):
            return PromptFile(test.prompts or [])
        if self._is_recorded:
            message = (
                "this test needs `prompts:`, to find each one with and without the instruction."
            )
            raise self._locate(("tests", index), message)
        raise self._locate(
            ("tests", index),
            "this test has no prompts. Add `prompts:` to it or to the suite, or run it with a "
            "file of logged conversations as --model.",
        )

    def _selected(self, index: int, test: SuiteTest, prompts: list[Prompt]) -> list[Prompt]:
        with self._at_setting(index, "tags"):
            kept = tagged(prompts, test.tags) if test.tags else prompts
        with self._at_setting(index, "exclude_tags"):
            dropped = set(tagged(prompts, test.exclude_tags or []))
            kept = [prompt for prompt in kept if prompt not in dropped]
            if prompts and not kept:
                raise InputError("no prompt is left. Exclude fewer tags.")
        with self._at_setting(index, "format"):
            _require_fit_for_format(test, kept)
        return kept

    def _at_setting(self, index: int, key: str) -> AbstractContextManager[None]:
        own = key in self._suite.tests[index].model_fields_set
        return self._at(("tests", index, key) if own else (key,))

    def _at(self, location: Loc) -> AbstractContextManager[None]:
        return located(self._locate, location)


def _modes(test: SuiteTest) -> dict[str, Effort | None]:
    """Each reasoning mode, by what it adds to the item's name."""
    efforts = list(dict.fromkeys(test.reasoning_effort))
    # Raw text has no template to set a mode in, and so is always in the default one.
    if test.format == "raw" and "default" in efforts:
        return {"": None}
    if test.format == "raw":
        raise _needs_template("reasoning_effort")
    return {f"-{effort}" if len(efforts) > 1 else "": effort for effort in efforts}


def _needs_template(key: str) -> InputError:
    return InputError(f"`{key}` needs the chat template. Remove it, or use `format: chat`.")


def _require_fit_for_format(settings: SuiteSettings, prompts: Sequence[Prompt]) -> None:
    if settings.format != "raw":
        return
    for key in ("system", "template_args"):
        if getattr(settings, key):
            raise _needs_template(key)
    if any(len(prompt.turns) > 1 for prompt in prompts):
        raise InputError("a prompt with several turns needs `format: chat`.")


SUFFIX = ".suite.yaml"
_NEAR_SUFFIXES = (".yaml", ".yml", ".suite", ".yaml.txt", ".yml.txt", ".suite.json")
_SNIFFED_BYTES = 1 << 20
_TESTS = re.compile(r"^\W*tests\W*:", re.MULTILINE)
_ASSERTION = re.compile(rf"\b({'|'.join(ASSERTIONS)})\W?:")


def is_meant_as_suite(path: Path) -> bool:
    return path.name.endswith(SUFFIX) or misnamed(path) is not None


def suite_files(path: Path) -> list[Path]:
    """A file itself, or all that a folder holds, misnamed ones included."""
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.rglob("*") if file.is_file() and is_meant_as_suite(file))
    if not files:
        raise InputError(f"{path} holds no *{SUFFIX} file. `emdash-guard init` writes some.")
    return files


def misnamed(path: Path) -> str | None:
    """The error for a file that is meant as a suite and is not named as one."""
    name = path.name.casefold()
    if path.name.endswith(SUFFIX) or not name.endswith(_NEAR_SUFFIXES) or not path.is_file():
        return None
    if ".suite" not in name and not _reads_like_a_suite(path):
        return None
    stem = re.sub(r"([._-]suites?)?(\.(ya?ml|txt|json))*$", "", path.name, count=1, flags=re.I)
    return f"{path}: this looks like a suite, and would not run. Rename it to {stem}{SUFFIX}."


def _reads_like_a_suite(path: Path) -> bool:
    # It is not parsed, since it may be mistyped too, or may belong to another tool.
    with path.open(encoding="utf-8", errors="replace") as file:
        text = file.read(_SNIFFED_BYTES)
    return bool(_TESTS.search(text) and _ASSERTION.search(text))
