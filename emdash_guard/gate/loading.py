"""From a suite file to its cases. Every mistake is found here, before any model loads."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path

from emdash_guard.errors import InputError, did_you_mean
from emdash_guard.files.prompts import Prompt, read_prompts
from emdash_guard.files.yaml_file import load_yaml
from emdash_guard.gate.assertions import tagged
from emdash_guard.gate.case import Case
from emdash_guard.gate.schema import ASSERTIONS, Decoding, Settings, Suite, SuiteTest
from emdash_guard.markers.definition import BUILT_IN, Marker, custom_marker
from emdash_guard.markers.morphemes import require_analyser

Location = tuple[str | int, ...]
Locate = Callable[[Location, str], InputError]
"""Makes the error for a message about one place in a suite."""


def load_suite(path: Path) -> list[Case]:
    if problem := misnamed(path):
        raise InputError(problem)
    file = load_yaml(path)
    return Resolver(file.validate(Suite), path, file.error).cases()


class Resolver:
    """Fills in each test's settings, marker and prompts."""

    def __init__(self, suite: Suite, path: Path, locate: Locate) -> None:
        self._suite = suite
        self._path = path
        self._locate = locate
        self._read_prompts = cache(read_prompts)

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
        markers = dict(BUILT_IN)
        for name, own in self._suite.markers.items():
            with self._at(("markers", name)):
                if name in BUILT_IN:
                    raise InputError(f"'{name}' is a built-in marker. Choose another name.")
                markers[name] = custom_marker(name, words=own.words or (), pattern=own.pattern)
        return markers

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
        prompts = self._prompts(index, test)
        with self._at(("tests", index, test.kind)):
            groups = assertion.groups(prompts)
        with self._at(("tests", index, "dial", "circuit")):
            dial = test.dial.own_circuit(self._path.parent) if test.dial else None
        own = self._suite.markers.get(marker.name)
        definition = (own.pattern or sorted(own.words or [])) if own else None
        return [
            Case(self._path.name, test, name, decoding, marker, groups, dial, definition)
            for name, decoding in test.decoding.items()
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
        inherited = Settings.model_fields.keys() - test.model_fields_set
        return test.model_copy(update={key: getattr(self._suite, key) for key in inherited})

    def _prompts(self, index: int, test: SuiteTest) -> list[Prompt]:
        if test.prompts is None:
            message = "this test has no prompts. Add `prompts:` to it or to the suite."
            raise self._locate(("tests", index), message)
        with self._at_setting(index, "prompts"):
            source = test.prompts
            prompts = (
                self._read_prompts(self._path.parent / source)
                if isinstance(source, str)
                else source
            )
        with self._at_setting(index, "tags"):
            kept = tagged(prompts, test.tags) if test.tags else prompts
        with self._at_setting(index, "exclude_tags"):
            dropped = set(tagged(prompts, test.exclude_tags or []))
            kept = [prompt for prompt in kept if prompt not in dropped]
            if not kept:
                raise InputError("no prompt is left. Exclude fewer tags.")
        with self._at_setting(index, "format"):
            require_fit_for_format(test, kept)
        return kept

    def _at_setting(self, index: int, key: str) -> AbstractContextManager[None]:
        own = key in self._suite.tests[index].model_fields_set
        return self._at(("tests", index, key) if own else (key,))

    @contextmanager
    def _at(self, location: Location) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise self._locate(location, str(error)) from error


def find_marker(name: str, markers: Mapping[str, Marker] = BUILT_IN) -> Marker:
    if name not in markers:
        raise InputError(f"there is no marker '{name}'. {did_you_mean(name, markers)}")
    return markers[name]


def require_fit_for_format(settings: Settings, prompts: Sequence[Prompt]) -> None:
    if settings.format != "raw":
        return
    for key in ("system", "template_args", "reasoning_effort"):
        if getattr(settings, key) and (key, settings.reasoning_effort) != (
            "reasoning_effort",
            "default",
        ):
            raise InputError(f"`{key}` needs the chat template. Remove it, or use `format: chat`.")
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
    # Not parsed: a misnamed suite may be mistyped too, and other tools' YAML is not ours to judge.
    with path.open(encoding="utf-8", errors="replace") as file:
        text = file.read(_SNIFFED_BYTES)
    return bool(_TESTS.search(text) and _ASSERTION.search(text))
