import pytest

from emdash_guard.errors import InputError
from emdash_guard.studies.examples import read_examples, swap_for_commas


@pytest.mark.parametrize(
    ("text", "swapped", "commas"),
    [
        ("rain—then sun", "rain, then sun", (4,)),
        ("rain — then sun", "rain, then sun", (4,)),
        ("Yes, salt—and, oddly, tin—paid", "Yes, salt, and, oddly, tin, paid", (9, 26)),
        ('"I was—" she said', '"I was," she said', (6,)),
        ('one word—"no"', 'one word, "no"', (8,)),
        ("wait—\nwhat—", "wait,\nwhat,", (4, 10)),
        ("他停下——然后", "他停下，然后", (3,)),
        ("in 1990—1995, a well-known lull", "in 1990—1995, a well-known lull", ()),
    ],
)
def test_a_swap_is_spaced_as_a_comma_and_says_where_it_is(text, swapped, commas):
    assert swap_for_commas(text) == (swapped, commas)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '\n{"prompt": "Go", "response": " a\\u2014b\\n"}\n'),
        ("a.csv", "\ufeffMy examples\r\nPrompt;Response\r\n\r\nGo;a—b\r\n"),
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "content": "Go"},'
            ' {"role": "assistant", "content": "a—b"}]}',
        ),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert [(e.prompt, e.response) for e in read_examples(tmp_path / name)] == [("Go", "a—b")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "Go", "response": "a -- b – c"}', "no response has an em dash"),
        ('{"prompt": "Go—now", "response": "a, b"}', "no response has an em dash"),
        ('{"response": "a—b"}', ":1: .*'prompt'"),
        ('{"prompt": "Go", "response": "a—b"}\n{"prompt": "Go", "response": " "}', ":2: .*blank"),
        ("", "no responses"),
    ],
)
def test_unusable_examples_are_refused(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content.encode())
    with pytest.raises(InputError, match=message):
        read_examples(tmp_path / "a.jsonl")
