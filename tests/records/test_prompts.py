import pytest
from pydantic import BaseModel, ConfigDict

from emdash_guard.errors import InputError
from emdash_guard.records.prompts import Message, Prompt, read_prompts


def read(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return read_prompts(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.yaml", "- {prompt: 'Hi, you', tags: [en, B], category: Chat, pair: 1}\n- Bye"),
        ("p.JSON", '[{"prompt":"Hi, you","tags":["en","B"],"category":"Chat","pair":1},"Bye"]'),
        (
            "p.jsonl",
            '{"id":7,"Question":"Hi, you","tags":"en,B","category":"Chat","pair":1}\n\n"Bye"',
        ),
        ("p.csv", "Asked, May\nCustomer Question;Tags;Category;Pair\nHi, you;en, B;Chat;1\nBye"),
        ("p.csv", '\ufeffMy prompts\nPrompt;Tags;Category;Pair\n"Hi, you";en, B;Chat;1\n;;;\nBye'),
        ("p.tsv", "prompt\ttags\tcategory\tpair\nHi, you\t['en', 'B']\tChat\t1\nBye\t\t\t\n"),
    ],
)
def test_formats_agree(tmp_path, name, text):
    first, second = read(tmp_path, name, text)
    assert (first.text, first.pair, first.category) == ("Hi, you", "1", "Chat")
    assert first.labels == {"en", "b", "chat"}
    assert second == Prompt(prompt="Bye")


def test_a_prompt_a_line(tmp_path):
    assert [p.text for p in read(tmp_path, "p.txt", "One: #1\r\n\r\n Two \n")] == ["One: #1", "Two"]


def test_inside_a_strict_model():
    class Suite(BaseModel):
        model_config = ConfigDict(strict=True)
        prompts: list[Prompt]

    turns = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    suite = Suite.model_validate({"prompts": ["Hi", "Hi", {"messages": turns, "tags": ["a"]}]})
    assert len(set(suite.prompts)) == 2
    assert suite.prompts[2].turns == (Message("system", "Be brief"), Message("user", "Hi"))
    assert Suite.model_validate_json(suite.model_dump_json()) == suite
    schema = Suite.model_json_schema()["$defs"]["Prompt"]
    assert (schema["type"], schema["additionalProperties"]) == (["string", "object"], False)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.yaml", "[]", "no prompts"),
        ("p.yaml", "- a\n- Summarise: cats", ":2: .*read as a key.*quote it"),
        ("p.yaml", "- a\n- What does the # sign mean?", ":2: .*cuts off"),
        ("p.yaml", "- 1984", ":1: .*quote it"),
        ("p.yaml", "- ' '", "blank"),
        ("p.yaml", "- promt: a", "Did you mean 'prompt'"),
        ("p.yaml", "- tags: [a]", "exactly one"),
        ("p.yaml", "- messages: [{role: assistant, content: a}]", "end in a user turn"),
        ("p.yaml", "- messages: [{role: usr, content: a}]", "Did you mean 'user'"),
        ("p.yaml", "- messages: [{role: user, contnt: a}]", "Did you mean 'content'"),
        ("p.txt", "\n", "no prompts"),
        ("p.csv", "prompt\nHi, you", ":2: .*double quotes"),
        ("p.csv", "id,prompt\n1,", ":2: .*blank"),
        ("p.jsonl", '{"q": "a"}', ":1: no field 'prompt'"),
        ("p.docx", "", "cannot read this kind"),
    ],
)
def test_refused(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, text)
