from pathlib import Path
from typing import Annotated, Literal

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, field_validator

from emdash_guard.config.yaml_file import YamlFile, load_yaml, parse_yaml
from emdash_guard.errors import InputError
from emdash_guard.records.prompts import Prompt


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Bound(Strict):
    max: float = Field(ge=0)
    per: Literal["chars", "words"] = "chars"


class Rate(Strict):
    name: str = ""
    rate: Bound


class Share(Strict):
    share: Bound


Check = Annotated[
    Annotated[Rate, Tag("rate")] | Annotated[Share, Tag("share")],
    Discriminator(lambda value: "rate" if "rate" in value else "share"),
]


class Suite(Strict):
    tests: list[Check] = []
    prompts: str | list[Prompt] = ""
    named: dict[str, Bound] = {}
    seed: int = 0

    @field_validator("seed")
    @classmethod
    def _not_thirteen(cls, seed):
        if seed == 13:
            raise ValueError("13 is unlucky. Use 14.")
        return seed


def parse(text):
    return YamlFile(Path("s.yaml"), parse_yaml(Path("s.yaml"), text))


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        *(
            (text, text)
            for text in [
                "no",
                "yes",
                "on",
                "5%",
                "0,5",
                "010",
                "1:30",
                "2025-08-05",
                ".nan",
                "1_000",
            ]
        ),
        ("1e-3", 0.001),
        ("1.0e3", 1000.0),
        ("True", True),
        ("-7", -7),
        ("", None),
        ("'1'", "1"),
        ("!!str 1", "1"),
        ('"\\u2014"', "—"),
        ("5 # comment", 5),
        ("em_dash #comment", "em_dash"),
        ("two words # comment", "two words"),
        ("'Why is it #1'", "Why is it #1"),
    ],
)
def test_scalars(typed, value):
    loaded = parse(f"on: {typed}\n").data["on"]
    assert (loaded, type(loaded)) == (value, type(value))


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("a: 9", "already on line 1"),
        ("rate: >5", "'min' and 'max'"),
        ("rate: >= 5", "'min' and 'max'"),
        ("p: Why is it #1 today", "cuts off '#1 today'"),
        ("prompt: 日本語の # 記号", "cuts off '# 記号'"),
        ("system: Avoid #hashtags", "cuts off"),
        ("p: '\\u2014'", "only in double quotes"),
        ("\u3000b: 1", r"U\+3000"),
        ("\tb: 1", "not tabs"),
        ("p: Summarise: cats", "quote it"),
        ("p: **bold** please", "quote it"),
        ("p: *bold", "quote it"),
        ("p: !important", "quote it"),
        ("p: {{topic}}", "quote it"),
        ("p:\xa0x\nq: 1", "plain space after the colon"),
        ("```", "Markdown fence"),
        ("mark: -", "quote it"),
        ("mark: :", "quote it"),
        ('p: "Hi" she said', "quote it"),
        ('p: "C:\\users"', "single quotes"),
        ('p: "open\nq: 1', "Close the quote"),
        ("max:5\nb: 1", "space after it"),
        ("max：5\nb: 1", "space after it"),
        ("p: [1, 2\nq: 1", "brackets"),
        ("--- {b: 1}", "second document"),
        ("b: &b [*b]", "no finished anchor"),
        ("b: \x1b", r"U\+001B"),
        ("b: " + "[" * 100_000, "limit of 32"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_mistakes_name_the_line_and_the_fix(typed, message):
    with pytest.raises(InputError, match=f"^s.yaml:2: .*{message}"):
        parse(f"a: 1\n{typed}\n")


def test_aliases_are_copies_and_merge():
    data = parse("a: &a {x: [1], y: 2}\nb: {<<: *a, y: 3}\n").data
    assert data["b"] == {"x": [1], "y": 3}
    assert data["b"]["x"] is not data["a"]["x"]


@pytest.mark.parametrize(("copies", "message"), [(9, "aliases expand"), (1, "nested deeper")])
def test_alias_bombs(copies, message):
    lines = [f"k{n + 1}: &k{n + 1} [{', '.join([f'*k{n}'] * copies)}]" for n in range(50)]
    with pytest.raises(InputError, match=message):
        parse("\n".join(["k0: &k0 x", *lines]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_line_ends(tmp_path, encoding):
    (tmp_path / "s.yaml").write_bytes("---\r\nm: —\r\nn: [1]\r\n".encode(encoding))
    file = load_yaml(tmp_path / "s.yaml")
    assert file.data == {"m": "—", "n": [1]}
    assert file.where(("n", 0, "absent")) == f"{tmp_path / 's.yaml'}:3"


@pytest.mark.parametrize(
    ("content", "message"),
    [("m: —".encode("cp1252"), "Save it as UTF-8"), (b"#" * 4_000_001, "limit of 4,000,000")],
    ids=["cp1252", "huge"],
)
def test_unreadable_files(tmp_path, content, message):
    (tmp_path / "s.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_yaml(tmp_path / "s.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "1: the file is empty."),
        ("Seed: 1", "1: unknown key 'Seed'. Did you mean 'seed'?"),
        ("seed: 13", "1: seed: 13 is unlucky. Use 14."),
        ("seed: true", "1: seed: expected a whole number, but found true."),
        ("seed:", "1: seed: expected a whole number, but found nothing. Give it a value."),
        (
            "tests:\n- rate:\n    max: 1\n  nme: a",
            "4: tests[0]: unknown key 'nme'. Did you mean 'name'?",
        ),
        ("tests:\n- rate:\n    mx: 1", "3: tests[0].rate: unknown key 'mx'. Did you mean 'max'?"),
        ("tests:\n- share: {}", "2: tests[0].share: the key 'max' is missing. Add it."),
        (
            "named:\n  a:\n    max: 1\n    per: word",
            "4: named.a.per: 'word' is not allowed here. Did you mean 'words'?",
        ),
        ("named:\n  a: {max: -1}", "2: named.a.max: -1 should be greater than or equal to 0."),
        (
            "prompts:\n- a\n- {prompt: b, tag: c}",
            "3: prompts[1]: unknown key 'tag'. Did you mean 'tags'?",
        ),
        (
            "prompts: {topic}",
            "1: prompts: expected text or a list, but found {'topic': None}. "
            "If this is text, quote it, or use '|' and put it on the next line.",
        ),
    ],
)
def test_validation_messages(text, message):
    with pytest.raises(InputError) as caught:
        parse(text).validate(Suite)
    assert str(caught.value) == f"s.yaml:{message}"


def test_every_problem_is_listed_in_file_order():
    with pytest.raises(InputError, match=r"^s.yaml:1: seed.*\ns.yaml:2: named.a.max.*like 0.5.*$"):
        parse("seed: x\nnamed: {a: {max: .nan}}").validate(Suite)


PIECES = [*"\n\t -:#[]{},'\"|>?!%@`\\1a—\x85\ufeff", ": ", "- ", "&a ", "*a", "<<: ", "---"]
PIECES += ["tests: ", "named: ", "prompts: ", "\n  ", "\\ud800"]
FUZZ = settings(max_examples=200, derandomize=True, deadline=None, database=None)


@FUZZ
@given(st.lists(st.sampled_from(PIECES), max_size=15).map("".join))
def test_any_text_loads_or_names_a_line(text):
    try:
        outcome = parse(text).validate(list[Prompt] | dict[str, Bound])
    except InputError as error:
        outcome = str(error)
    assert isinstance(outcome, list | dict) or outcome.split(":")[1].isdigit()


WORDS = st.text("ab —:#'\n", max_size=8)


@FUZZ
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | WORDS,
        lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner),
        max_leaves=6,
    )
)
def test_what_pyyaml_writes_comes_back(data):
    assert parse(yaml.safe_dump(data, allow_unicode=True)).data == data
