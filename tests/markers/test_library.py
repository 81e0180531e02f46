import random

import pytest

from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document
from emdash_guard.markers.library import LIBRARY

BODY = "The tide turns twice a day. The moon pulls the water. The sun helps a little.\n\n"

FOUND = {
    "stock_words": [
        "Let's delve in.",
        "She delved further.",
        "Delving is slow work.",
        "A TAPESTRY of sound.",
        "This underscores the point.",
        "It was a pivotal year.",
    ],
    "stock_phrases": [
        "It's worth noting that tides vary.",
        "It’s important to note the date.",
        "The bridge is a testament to its builders.",
        "Bees play a crucial role.",
        "In today's fast-paced world, we rush.",
        "Her voice was barely above a whisper.",
    ],
    "not_x_but_y": [
        "It's not a bug, it's a feature.",
        "It’s not a bug—it’s a feature.",
        "It's not X, it's Y.",
        "This isn't about money. It's about trust.",
        "That isn't luck; that is skill.",
        "They weren't lost - they were hiding.",
        "You're not failing. You're learning.",
        "The problem isn't the code, it's the process.",
        "It is not just a tool, but a partner.",
        "We not only cut costs but also raised pay.",
        "It was not anger but grief.",
        "It was not a defeat, but a lesson.",
        "He left not because he was bored, but because he was afraid.",
        "She didn't just win. She dominated.",
        "It doesn't just save time, it saves lives.",
        "The wall did not fall; it dissolved.",
        "It's **not** a phase. It's a calling.",
        "Work is no longer a place but an activity.",
    ],
    "triad": [
        "It is fast, cheap, and reliable.",
        "It is fast, cheap and reliable.",
        "Bring bread, cheese, or wine.",
        "Fast, simple, and secure.",
        "It is **fast**, **cheap**, and **reliable**.",
        "However, speed, cost, and size all matter.",
        "We cut costs, raised pay, and kept every job.",
        "There was no plan, no map, no money.",
        "It needs a clear goal, a small team, and a deadline.",
    ],
    "opener": [
        "Great question! Tides follow the moon.",
        "**Great question!** Tides follow the moon.",
        "\n\nWhat a fascinating question. Tides follow the moon.",
        "That’s a really good point, and it has an answer.",
        "Ah, excellent question — tides follow the moon.",
        "Certainly! Tides follow the moon.",
        "Sure, here is the list.",
        "Of course! Tides follow the moon.",
        "Absolutely.",
        "You're absolutely right! I misread it.",
        "I'd be happy to help with that.",
        "Here is a short essay on tides:\n\nThe sea rises.",
    ],
    "closing_offer": [
        BODY + "Want me to draw a chart?",
        BODY + "Would you like me to go on?",
        BODY + "Let me know if you have any other questions!",
        BODY + "Let me know if you want more. Good luck!",
        BODY + "If you’d like, I can turn this into a table.",
        BODY + "I can also shorten it if you want.",
        BODY + "Feel free to ask about neap tides. 😊",
        BODY + "I hope this helps!",
        BODY + "Shall I add the times?",
        BODY + "Is there anything else you need?",
        BODY + "Would you like me to:\n- add a chart\n- add the times\n- stop here",
    ],
    "emoji": ["Done ✅", "🚀", "👍🏽", "👩‍👩‍👧", "🇯🇵", "1️⃣", "I ❤️ it", "⚠️ Careful", "了解😊"],
    "numbered": [
        "1. Mix",
        "Steps:\n  2) Mix",
        "**3. Mix**",
        "### 4. Mix",
        "> 10. Mix",
        "1．混ぜる",
        "① 混ぜる",
    ],
}

MISSED = {
    "stock_words": [
        "Twelve shelves.",
        "They drove to Delvecchio's.",
        "The landscape was flat.",
        "Call `delve` to debug.",
    ],
    "stock_phrases": [
        "The house is worth nothing.",
        "She read the Old Testament.",
        "He played a role in the film.",
        "The conclusion was wrong.",
    ],
    "not_x_but_y": [
        "It's not raining.",
        "I don't know. Something is wrong.",
        "I don't know, but I can ask.",
        "It's not perfect, but it works.",
        "It is not cheap, but the quality is good.",
        "She did not come, but her brother did.",
        "I couldn't help but laugh.",
        "I'm not sure. I'm tired.",
        "It isn't ready. We are working on it.",
        "It's not a bug. It's not a feature.",
        "The knot is tight but neat.",
        "Last but not least, thanks.",
        "If it's not raining, it's a good day to walk.",
    ],
    "triad": [
        "Bring bread and cheese.",
        "Bring bread, cheese, wine, and olives.",
        "Bring bread, cheese, wine and olives.",
        "However, she left, and he stayed.",
        "In the morning, Tom and Ann left.",
        "She left, slamming the door, and ran.",
        "He came home, tired, and went to bed.",
        "It hung in the air, cold and still.",
        "It cost 1,200, and 3,400 more later.",
        "The plan, however, failed.",
        "My brother, a doctor, left.",
    ],
    "opener": [
        "The great question of the age was land.",
        "Great questions deserve time.",
        "Sure enough, the tide turned.",
        "Certainly the best known case is Fundy.",
        "Absolutely nothing moved.",
        "Of course, tides vary by coast.",
        '"Sure," she said.',
        "Here is where the river ends.",
        "Tides follow the moon. Great question!",
    ],
    "closing_offer": [
        BODY,
        "Let me know if this is wrong. " + BODY,
        BODY + '"Want me to drive?" she asked.',
        BODY + "She never let me know if it arrived.",
        BODY + "They didn't want me to go.",
        BODY + "Why does the moon pull harder?",
    ],
    "emoji": ["© 2020, Acme™", "a → b ↔ c", "#1 * 2", "日本語", "✓ done", "`✅`"],
    "numbered": [
        "1.5 litres",
        "1990. That was the year.",
        "See step 1. Then mix.",
        "- Mix",
        "```\n1. code\n```",
    ],
}


def cases(table):
    return [(name, text) for name, texts in table.items() for text in texts]


def test_the_library_is_built_in_and_every_marker_has_cases():
    assert [marker.name for marker in LIBRARY] == list(FOUND) == list(MISSED)
    assert all(BUILT_IN[marker.name] is marker for marker in LIBRARY)


@pytest.mark.parametrize(("name", "text"), cases(FOUND))
def test_an_everyday_form_is_one_mark(name, text):
    assert Document(text).count(BUILT_IN[name]) == 1


@pytest.mark.parametrize(("name", "text"), cases(MISSED))
def test_a_near_miss_is_none(name, text):
    assert Document(text).count(BUILT_IN[name]) == 0


@pytest.mark.parametrize(
    ("name", "text", "marks"),
    [
        ("not_x_but_y", "İ `x` It isn't luck, it's skill.", ["isn't luck, it's"]),
        ("not_x_but_y", "Not war but peace. Not I but you.", ["Not war but"]),
        ("triad", "So. It is red, green, and pale blue.", ["red, green, and pale"]),
        (
            "triad",
            "Hot, dry and flat; cold, wet and steep",
            ["Hot, dry and flat", "cold, wet and steep"],
        ),
        ("opener", "**Sure!** Great question!", ["Sure"]),
        ("emoji", "🎉🎉 ok", ["🎉", "🎉"]),
        ("numbered", "1. a\n2. b", ["1.", "2."]),
    ],
)
def test_spans_point_at_the_mark(name, text, marks):
    assert [text[a:b] for a, b in Document(text).spans(BUILT_IN[name])] == marks


def test_only_the_closing_offer_needs_a_finished_answer():
    assert [marker.name for marker in LIBRARY if marker.at_ending] == ["closing_offer"]


def test_spans_are_in_order_and_inside_any_text():
    chance = random.Random(0)
    words = "not n't but and or it is was a just ed ing sure 1. İ 🎉"
    pieces = [*words.split(), *",,,.;—\n\t*"]
    for _ in range(1500):
        text = "".join(
            p + chance.choice(["", " ", " ", "  "]) for p in chance.choices(pieces, k=25)
        )
        for marker in LIBRARY:
            spans = marker.in_prose(text)
            edges = [0, *(edge for span in spans for edge in span), len(text)]
            assert edges == sorted(edges), (marker.name, text)
            assert all(start < end for start, end in spans), (marker.name, text)
