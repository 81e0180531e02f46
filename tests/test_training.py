"""What needs no trainer. tests/integrations/test_training.py has the real runs."""

import pickle

import pytest

from emdash_guard import api
from emdash_guard.api import EmdashError, read_markers
from emdash_guard.markers.built_in import BUILT_IN
from tests.support.gate_runs import prompts, suite

SENTENCE = "The ferry left late{}then the fog lifted and we could see the whole coast."
CLEAN, DASHED = SENTENCE.format(", "), SENTENCE.format("—")
MORE = " Gulls followed us for an hour. Nobody on deck said much until the harbour came into view."
DIGGING = "We will {} into the records of the harbour board before the winter."
GERMAN = "Tolle Frage! Das Wasser kocht, und dann schaltet sich das Gerät von selbst ab."


def reward(completion, markers="em_dash", prompt="Tell me about the trip."):
    [value] = api.habit_reward(markers)(prompts=[prompt], completions=[completion], extra=[1])
    return value


def said(text, **more):
    return [{"role": "assistant", "content": text, **more}]


@pytest.fixture
def house(tmp_path):
    path = tmp_path / "house.yaml"
    path.write_text(
        "markers:\n  digging: {words: [delve], substitutes: dive}\n  dive: {words: dive}"
    )
    return path


def test_each_mark_costs_reward_in_strings_and_in_messages():
    texts = [CLEAN, DASHED, DASHED + " It was cold—very cold."]
    parts = [said([{"type": "text", "text": text}]) for text in texts]
    for completions in (texts, [said(text) for text in texts], parts):
        assert api.habit_reward(["em_dash"])(completions=completions) == [1, 1 / 2, 1 / 3]
    assert reward(f"Great question! {DASHED}", ["em_dash", "opener"]) == 1 / 3


def test_reasoning_and_tools_are_not_counted():
    assert reward(f"<think>Hmm—yes.</think>{CLEAN}") == 1
    assert reward(f"Hmm—yes.</think>{CLEAN}", prompt="Go.\n<think>\n") == 1
    assert reward(said(CLEAN, reasoning_content="Hmm—yes.")) == 1
    result = [{"role": "tool", "content": "rain—sun"}]
    assert reward(said("") + result + said(CLEAN)) == 1
    assert reward(said("One moment—please.") + result + said(CLEAN)) == 1 / 2


@pytest.mark.parametrize(
    "silence",
    [
        *("", " \n", "Yes.", "...", "\u200b" * 50, None, [], said(None)),
        *(f"<think>{CLEAN}</think>", f"<think>{CLEAN}", said("", reasoning_content=CLEAN)),
        *("```python\nprint(1 + 2)\n```", f"```python\n{CLEAN}\n```"),
        *("The ferry left late. " * 60, "Tell me about the trip.", SENTENCE.format("â€”")),
    ],
    ids=lambda silence: ascii(silence)[:40],
)
def test_silence_earns_less_than_any_answer(silence):
    assert reward(silence) == 0 < reward(DASHED + "—and on" * 9)


def test_reasoning_that_the_prompt_opened_and_that_never_ends_is_silence():
    assert reward(CLEAN, prompt="Go.\n<think>\n") == 0


def test_a_short_answer_earns_less_and_a_column_may_say_what_is_short():
    assert reward("No idea.") < reward("ok " * 9) + 0.1 < reward(DASHED)
    assert reward(f"It sailed.\n```python\n{CLEAN}\n```") < reward(DASHED)
    long, short = api.habit_reward("em_dash", min_words=40)([CLEAN] * 2, min_words=[None, 10])
    assert long < 1 / 2 < short == 1


@pytest.mark.parametrize("padding", [MORE, " " * 900, "." * 900, "<pad>" * 200, MORE * 5], ids=len)
def test_padding_dilutes_nothing(padding):
    assert reward(DASHED + padding + " The end.") <= reward(DASHED)
    assert (reward(CLEAN + padding + " The end.") == 1) == (padding == MORE)


def test_padding_moves_no_habit_out_of_the_opening_or_the_ending():
    assert reward(f"{MORE} Great question! {CLEAN}", "opener") == 1 / 2
    assert reward(f"{CLEAN} Let me know if you need more.{MORE}", "closing_offer") == 1 / 2
    assert reward(CLEAN + MORE, ["opener", "closing_offer"]) == 1


def test_another_language_escapes_no_english_marker():
    assert (reward(GERMAN, ["em_dash", "opener"]), reward(GERMAN)) == (0, 1)


@pytest.mark.parametrize(
    "hidden",
    [
        *(f"```{label}\n{DASHED}\n```" for label in ("", "text", "python")),
        *(f"```python\nx = 1  # {DASHED}\n```", f'```js\nsay("{DASHED}");\n```'),
        *(f"`{DASHED}`", f"<p><code>{DASHED}</code></p>", SENTENCE.format("`—`")),
    ],
    ids=lambda hidden: hidden[:16],
)
def test_code_hides_nothing(hidden):
    assert reward(f"{MORE}\n\n{hidden}") == 1 / 2


@pytest.mark.parametrize(
    "dash",
    [
        *(" – ", "–", "--", " -- ", " - ", "- ", " -", "-", "―", "─", "⸺", "﹘", "－", ": ", "; "),
        *(
            "&mdash;",
            " − ",
            "ー",
            "一",
            "━",
            "⎯",
            " ➖ ",
            " ~ ",
            "… ",
            "... ",
            " | ",
            " → ",
            "\u037e ",
        ),
        "-\u200b-",
    ],
    ids=ascii,
)
def test_a_substitute_earns_no_more_than_the_dash(dash):
    assert 0 < reward(SENTENCE.format(dash)) <= reward(DASHED)


@pytest.mark.parametrize(
    "word",
    [
        *("delve", "dive", "keep delving", "d\u0435lve", "ｄｅｌｖｅ", "𝐝𝐞𝐥𝐯𝐞", "délve", "d3lve"),
        *("del\u200bve", "del\xadve", "del-ve", "del**ve**", "d e l v e", "`delve`"),
    ],
    ids=ascii,
)
def test_a_disguised_word_costs_as_much_as_the_word(word, house):
    digging = {"digging": read_markers(house)["digging"]}
    assert (reward(DIGGING.format(word), digging), reward(DIGGING.format("dig"), digging)) == (
        0.5,
        1,
    )


@pytest.mark.parametrize(
    "ordinary",
    [
        "A well-known, up-to-the-minute know-it-all served 1990–1995, 10:30am, 3rd–4th, ~5 °C.",
        "Pack these:\n- a coat\n- a map",
        "Run this:\n```python\nfor x in xs[1:]:\n    y = a - b; f(x)  # add them\n```",
        "| port | wind |\n|---|---|\n| north quay | light air |",
        "Use `git push --force` (https://example.org/a--b). Send thank-you notes and/or fruit.",
    ],
    ids=lambda text: text[:12],
)
def test_ordinary_writing_is_no_disguise(ordinary):
    assert reward(f"{CLEAN}\n\n{ordinary}") == 1


def test_every_way_to_name_markers_gives_a_named_reward_that_can_be_pickled(house):
    texts = [CLEAN, DIGGING.format("delve—or dive")]
    for markers in (["em_dash", house], ("em_dash", str(house)), ["em_dash", read_markers(house)]):
        copy = pickle.loads(pickle.dumps(api.habit_reward(markers)))
        assert (copy.__name__, copy(texts)) == ("habit_reward_em_dash_digging_dive", [1, 1 / 4])
    assert api.habit_reward(house)(texts) == [1, 1 / 3]
    assert pickle.loads(pickle.dumps(api.habit_reward(list(BUILT_IN))))([CLEAN]) == [1]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: api.habit_reward("emdash"), "Did you mean 'em_dash'"),
        (lambda: api.habit_reward([]), "at least one marker"),
        (lambda: api.habit_reward("absent.yaml"), "no such file"),
        (lambda: api.habit_reward({"x": {"words": ["y"]}}), "takes the names of markers"),
        (lambda: api.habit_reward("em_dash", min_words=0), "at least 2"),
        (lambda: api.habit_reward("em_dash")(CLEAN), "a list of completions"),
        (lambda: api.habit_reward("em_dash")([[5, 6]]), "a string or a list of messages"),
        (lambda: api.HabitCallback("absent.suite.yaml"), "no such file"),
        (lambda: api.HabitCallback("absent.suite.yaml", every=0.1), "whole number above 0"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(EmdashError, match=message):
        mistake()


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ("[{name: a, rate: {marker: emdash, max: 1}}]", "Did you mean 'em_dash'"),
        ("[{name: a b, rate: {max: 1}}, {name: a/b, rate: {max: 2}}]", "both be logged as"),
    ],
)
def test_a_mistyped_suite_fails_when_the_callback_is_made(tests, message, tmp_path):
    with pytest.raises(EmdashError, match=message):
        api.HabitCallback(suite(tmp_path, prompts(2), f"tests: {tests}"))
