"""The suite file, as typed. The JSON Schema for editors is generated from these models."""

from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    field_validator,
    model_validator,
)

from emdash_guard.config.markers import MarkerDefinition
from emdash_guard.config.values import (
    Count,
    Share,
    StrictModel,
    Text,
    Words,
    as_list,
    format_version,
)
from emdash_guard.gate.assertions import (
    AnswersAssertion,
    Assertion,
    CliffAssertion,
    ComplianceAssertion,
    DialAssertion,
    Policy,
    RateAssertion,
    SeparationAssertion,
    ShareAssertion,
)
from emdash_guard.gate.result import TextRule
from emdash_guard.markers.document import Counting
from emdash_guard.model.request import Effort, Format, Sampling
from emdash_guard.records.prompts import Prompt
from emdash_guard.stats.verdicts import rounds

MAX_SAMPLES = 4096
_Samples = Annotated[int, Field(ge=1, le=MAX_SAMPLES)]


class Decoding(StrictModel):
    """Parameters left out are neutral: the model's own defaults are never used."""

    temperature: Annotated[float, Field(ge=0)]
    """0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = Sampling.top_p
    top_k: Annotated[int, Field(ge=0)] = Sampling.top_k
    """0 keeps every token."""
    min_p: Annotated[float, Field(ge=0, le=1)] = Sampling.min_p
    repetition_penalty: Annotated[float, Field(gt=0)] = Sampling.repetition_penalty
    samples: _Samples | None = None
    """Samples per prompt in the first round. Left out, that round asks half the prompts, once."""
    max_samples: _Samples | None = None
    """Rounds double up to this: `samples` if that is given, or else 16."""

    @model_validator(mode="after")
    def _samples_make_sense(self) -> Self:
        if self.temperature == 0 and max(self.samples or 1, self.max_samples or 1) > 1:
            raise ValueError(
                "temperature 0 gives the same text every time. "
                "Remove `samples` and `max_samples`, or raise the temperature."
            )
        if self.samples and self.max_samples and self.samples > self.max_samples:
            raise ValueError("`samples` is above `max_samples`. Raise `max_samples`.")
        return self

    @property
    def sampling(self) -> Sampling:
        return Sampling(**self.model_dump(exclude={"samples", "max_samples"}))

    @property
    def rounds(self) -> list[int]:
        """The samples of each prompt after each round that asks every prompt."""
        if self.temperature == 0:
            return [1]
        most = self.max_samples or self.samples or 16
        return rounds(self.samples or 1, most)

    @property
    def first_whole_round(self) -> int:
        """The samples of each prompt to start with, where smaller rounds would save nothing."""
        return self.samples or min(2, self.rounds[-1])


VERSION = 1
ASSERTIONS = ("rate", "share", "cliff", "compliance", "answers", "dial", "separation")
_REPLAY_KEYS = {"name", "separation", "unsettled", "baseline_tolerance"}

Prompts = Annotated[
    Annotated[Text, Tag("file")] | Annotated[list[Prompt], Field(min_length=1), Tag("list")],
    Discriminator(lambda value: "file" if isinstance(value, str) else "list"),
]
Efforts = Annotated[
    list[Effort],
    Field(min_length=1),
    BeforeValidator(
        lambda typed: as_list("default" if typed is None else typed),
        json_schema_input_type=Effort | list[Effort] | None,
    ),
]
TextRules = Annotated[
    list[TextRule], BeforeValidator(as_list, json_schema_input_type=TextRule | list[TextRule])
]


class SuiteSettings(StrictModel):
    """What a suite sets for all its tests, and a test may set for itself."""

    prompts: Prompts | None = None
    """A list, or a file relative to the suite. By default, what recorded responses answer."""
    prompt_field: Text | None = None
    """The field of that file that holds the prompt, if its name is unusual."""
    expected_field: Text | None = None
    """The field of that file that holds the right answer, if its name is unusual."""
    where: dict[Text, str | int | bool] = Field(default_factory=dict)
    """Keep the file's records whose fields have these values."""
    tags: Words | None = None
    """Keep the prompts that have any of these tags or categories."""
    exclude_tags: Words | None = None
    """Drop the prompts that have any of these."""
    format: Format = "chat"
    """`raw` sends each prompt as text to continue, with no chat template."""
    system: Text | None = None
    """A system prompt, for prompts that have none of their own."""
    template_args: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables for the model's chat template."""
    reasoning_effort: Efforts = ["default"]  # noqa: RUF012 (pydantic copies it)
    """`default` is the mode that the model is served in. A list tests each."""
    reasoning_tokens: Count = 1024
    """The budget for reasoning, apart from `max_tokens`."""
    max_tokens: Count = 256
    """The budget for the answer."""
    seed: Annotated[int, Field(ge=0)] = 0
    decoding: Annotated[dict[str, Decoding], Field(min_length=1)] = Field(
        default_factory=lambda: {"greedy": Decoding(temperature=0)}
    )
    """Every test runs under each entry. Greedy alone by default."""
    counting: Counting = "prose"
    """`prose` counts punctuation as a reader would; `literal` counts code points."""
    unsettled: Policy = "estimate"
    """What decides a test whose interval still spans its bound after the last round."""
    max_unanswered: Share = 0.1
    """A test fails when more of its responses than this are blank, faulty or unreadable."""
    allow_answers: TextRules = Field(default_factory=list)
    """Count answers that are `alike`, `echo` the prompt or `loop`, where that is right."""
    baseline_tolerance: Share = 0.2
    """With --emdash-baseline, a test fails when it is shown to have risen by more than this.

    An `answers` test uses it only where the suite gives it.
    """

    @model_validator(mode="before")
    @classmethod
    def _no_blank_assertion(cls, typed: Any) -> Any:
        for key in ASSERTIONS if isinstance(typed, dict) else ():
            if key in cls.model_fields and typed.get(key, ...) is None:
                raise ValueError(f"`{key}` is empty. Indent its keys under it.")
        return typed


class SuiteTest(SuiteSettings):
    """One assertion, run under each decoding."""

    name: Text
    rate: RateAssertion | None = None
    share: ShareAssertion | None = None
    cliff: CliffAssertion | None = None
    compliance: ComplianceAssertion | None = None
    answers: AnswersAssertion | None = None
    dial: DialAssertion | None = None
    separation: SeparationAssertion | None = None

    @model_validator(mode="after")
    def _has_one_assertion(self) -> Self:
        given = [key for key in ASSERTIONS if getattr(self, key)]
        if not given:
            raise ValueError(f"this test asserts nothing. Add one of: {', '.join(ASSERTIONS)}.")
        if len(given) > 1:
            raise ValueError(f"a test has one assertion. Split {' and '.join(given)} into tests.")
        if self.separation and (unused := self.model_fields_set - _REPLAY_KEYS):
            raise ValueError(f"`separation` replays saved contexts. Remove `{min(unused)}`.")
        return self

    @property
    def kind(self) -> str:
        return next(key for key in ASSERTIONS if getattr(self, key))

    @property
    def assertion(self) -> Assertion:
        assertion: Assertion = getattr(self, self.kind)
        return assertion


class Suite(SuiteSettings):
    """An emdash-guard suite. Its file name ends in `.suite.yaml`."""

    version: Annotated[int, format_version(VERSION)] = VERSION
    """Of the suite format."""
    markers_file: Words | None = None
    """A file of your team's markers, relative to the suite. Or several."""
    markers: dict[str, MarkerDefinition] = Field(default_factory=dict)
    tests: Annotated[list[SuiteTest], Field(min_length=1)]

    @field_validator("markers", mode="before")
    @classmethod
    def _not_a_file(cls, value: Any) -> Any:
        if isinstance(value, str) and value.casefold().endswith((".yaml", ".yml")):
            raise ValueError(f"to include a file, write 'markers_file: {value}'.")
        return value
