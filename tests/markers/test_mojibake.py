import pytest

from emdash_guard.markers.mojibake import garbled, hides_marks, misread

HEALTHY = [
    "The ferry was late—again.",
    "The ferry was late — again.",
    "It’s a “short” walk… they said.",
    'She said, "Wait—not yet."',
    "Open 9–5, closed on Sundays—sorry.",
    "UTF-8 is an encoding—it maps characters to bytes.",
    "UTF-8 is an encoding — it maps characters to bytes.",
    "Run `iconv` on the file—it’s in Latin-1.",
    "You’ll see `Ã©` when the encoding is wrong.",
    '{"reply": "The ferry was late—again."}',
    "```\nThe ferry was late—again.\n```",
]


@pytest.mark.parametrize("codec", ["cp1252", "latin-1", "mac-roman", "cp1251", "cp437", "gbk"])
@pytest.mark.parametrize("text", HEALTHY)
def test_text_that_went_through_the_wrong_decoder_is_garbled(text, codec):
    decoded_wrongly = text.encode().decode(codec, "replace")
    assert garbled(text) is None
    assert misread(decoded_wrongly)
    assert hides_marks(decoded_wrongly)


@pytest.mark.parametrize("sign", ["\ufffd", "âĢĶ", "Ġ", "Ċ", "Ã¢â‚¬â€"])
def test_lost_bytes_and_undecoded_tokens_are_garbled(sign):
    assert garbled(f"late{sign}again")
    assert hides_marks(f"late{sign}again")


@pytest.mark.parametrize(
    "text",
    [
        "Search the export for `â€”` and put the dash back.",
        'The odd "â€™" was once an apostrophe.',
        "**â€œ** is an opening quote.",
        'With the wrong encoding, "don\'t" is shown as "donâ€™t".',
        "Sequences like â€™, â€œ and â€” mean that UTF-8 was read as Windows-1252.",
        "Your page has â€™ instead of an apostrophe, so declare its charset.",
        "That’s mojibake. The bytes behind weâ€™re were read one at a time.",
        "Common mojibake:\n\n| seen | meant |\n|---|---|\n| â€¦ | ellipsis |",
        "Mojibake to look for:\n- â€™ -> apostrophe\n- â€” -> dash",
        "Fix the encoding:\n```python\nfix('itâ€™s')\n```",
        "「â€™」は文字化けです。",
        'The tokenizer stores "helloĠworld", with a letter for the space.',
        "A failed decoding leaves `na\ufffdve`, with the replacement character (\ufffd).",
    ],
)
def test_an_answer_that_explains_garbled_text_is_not_garbled(text):
    assert (garbled(text), hides_marks(text), misread(text)) == (None, None, None)


def test_an_explanation_that_was_itself_decoded_wrongly_is_garbled():
    text = "If you see `â€™`, the encoding is wrong—it’s an easy fix."
    assert misread(text) is None
    assert misread(text.encode().decode("cp1252", "replace"))
