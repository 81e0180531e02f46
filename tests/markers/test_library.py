import random
import re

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
        "The strike catalyzed a decade of reform.",
        "An enzyme is a protein. Its discovery was a catalyst for change.",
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
        "Dogs, on the other hand, are social, loyal, and kind.",
        "Many fruits, such as apples, pears, and plums, keep well.",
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
        "Dear Ann,\n\nIt is attached.\n\nBest,\nTom\n\nLet me know if you'd like it shorter.",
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
    "stock_transition": [
        "Moreover, tides vary.",
        "Tides vary. Additionally, winds do.",
        "**In conclusion**, go.",
        "- That said, it works.",
    ],
    "stock_names": ["Elara drew her sword.", "It was Dr. Sarah Chen.", "Kael's horse was lame."],
    "trailing_participle": [
        "Sales doubled last year, highlighting the importance of timing.",
        "The bridge opened in 1932, further cementing the city's role.",
        "It runs offline, making it ideal for travel.",
        "In 1990, the law changed, paving the way for reform.",
        "Sales rose, underscoring the need for stock.",
        ", highlighting the importance of...",
    ],
    "serves_as": [
        "The library serves as a meeting place.",
        "It stands as a monument to greed.",
        "The liver acts as a filter.",
        "The fort served as the capital.",
    ],
    "vague_attribution": [
        "Experts say",
        "Experts say that naps help.",
        "Naps help, and studies have consistently shown it.",
        "Some argue that it is late.",
        "It is widely believed that he fled.",
        "Naps help, according to experts.",
    ],
    "reveal": [
        "The result? Silence.",
        "We shipped it. And the best part? It's free.",
        "But here's the thing: nobody came.",
        "We waited. The catch: it costs more.",
        "**The problem?** Money.",
    ],
    "staccato": [
        "No setup. No config.",
        "It installs in a minute or so. No setup. No config. Just code.",
        "Fast. Simple. Yours.",
        '"No fees. No queues."',
    ],
    "preamble": [
        "Here's a...",
        "Here are some tips:",
        "Here’s a short poem about rain.",
        "Here is a short essay on tides:\n\nThe sea rises.",
        "Sure, here is the list.",
        "Saving is hard.\n\nHere are some tips:\n- Cook.\n\nHere are more:",
        "Below is a summary.",
    ],
    "apology": [
        "I apologize for the confusion.",
        "I'm sorry, but I can't do that.",
        "You're right, my apologies.",
        "Sorry about that!",
        BODY * 4 + "I'm sorry for any confusion.",
    ],
    "ai_disclaimer": [
        "As an AI language model, I don't have personal opinions.",
        "Sorry, but as a text-based AI, I can't see it.",
        "I'm just a chatbot.",
        "I don't have access to real-time prices.",
        "As of my last update, it was.",
    ],
    "upbeat_conclusion": [
        "The future looks bright.",
        BODY + "The future of tidal power is promising.",
        BODY + "Exciting times lie ahead!",
        BODY + "With a little practice, you'll read the tables easily.",
        BODY + "You've got this!",
        BODY + "Happy sailing!",
    ],
    "bold_label": [
        "- **Speed:** it is fast.",
        "1. **Speed**: it is fast.",
        "* **Speed** – it is fast.",
        "- **Speed.** It is fast.",
        "- **速度**：速い",
        "2. **Speed**\n   It is fast.",
    ],
}

MISSED = {
    "stock_words": [
        "Twelve shelves.",
        "They drove to Delvecchio's.",
        "The landscape was flat.",
        "Call `delve` to debug.",
        "The step is catalyzed by the enzyme.",
        "Platinum is a good catalyst.",
        "Private variables start with an underscore.",
        "Navigate to the Settings menu.",
        "She has elevated blood pressure.",
        "Use galvanized steel.",
        "He grew up in foster care.",
        "Check her vital signs.",
        "Reshape the array first.",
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
        "Dogs, on the other hand, are highly social and thrive on company.",
        "Cats, for the most part, hunt alone and sleep by day.",
        "Dogs, which were bred over many centuries for work, love people and thrive.",
        "Paris, the capital and largest city of France, is very old and often busy.",
        "So a = 9, b = 48, and c = 90.",
        "The roots are 2, 3, and 5.",
        "Solve for x, y and z.",
    ],
    "opener": [
        "The great question of the age was land.",
        "Great questions deserve time.",
        "Sure enough, the tide turned.",
        "Certainly the best known case is Fundy.",
        "Absolutely nothing moved.",
        "Of course, tides vary by coast.",
        '"Sure," she said.',
        "Here is a short essay on tides:",
        "Tides follow the moon. Great question!",
    ],
    "closing_offer": [
        BODY,
        "Let me know if this is wrong. " + BODY,
        BODY + '"Want me to drive?" she asked.',
        BODY + "She never let me know if it arrived.",
        BODY + "They didn't want me to go.",
        BODY + "Why does the moon pull harder?",
        "Dear Ann,\n\nThe report is attached. Let me know if you have any questions.",
        "Hi Ann,\n\nIt is attached. Feel free to ask for more.\n\nBest regards,\nTom",
        "Lunch is at noon. Let me know if Friday suits you.",
        "I'm happy to help. What is the essay about?",
    ],
    "emoji": ["© 2020, Acme™", "a → b ↔ c", "#1 * 2", "日本語", "✓ done", "`✅`"],
    "numbered": [
        "1.5 litres",
        "1990. That was the year.",
        "See step 1. Then mix.",
        "- Mix",
        "```\n1. code\n```",
    ],
    "stock_transition": [
        "However, tides vary.",
        "In addition to tides, there is wind.",
        "The overall, final cost rose.",
        "Overall costs rose.",
    ],
    "stock_names": ["Sarah met Marcus.", "The Chen dynasty fell.", "A thorn in the lyrics."],
    "trailing_participle": [
        "She left, slamming the door.",
        "However, ensuring safety is hard.",
        "In a city as large as this, reducing waste takes years.",
        "It helps by cutting costs, improving speed, and saving time.",
        "The long annual report, highlighting three risks, was ignored.",
        "The lake lay still, reflecting the light.",
    ],
    "serves_as": [
        "Rice is often served as a side dish.",
        "She served as mayor for years.",
        "He served as the company's chief executive.",
        "They act as if nothing happened.",
        "It will function as usual.",
        "Serve as soon as it is hot.",
    ],
    "vague_attribution": [
        "These studies show a link.",
        "Harvard researchers say so.",
        "Studies show a link (Lee, 2019).",
        "According to researchers at Kew, it is rare.",
        "Some of you say no.",
    ],
    "reveal": [
        "What was the result? I don't know.",
        "Was it the light? The angle? Or my eyes?",
        "The result was silence.",
        BODY * 4 + '"The key? I lost it," she said.',
        "Print the result: 4",
    ],
    "staccato": [
        "It rained. We stayed in.",
        "Ask Dr. J. R. Smith. He knows.",
        "1. Mix.\n2. Bake.\n3. Eat.",
        "No one came to the party last night. No one called.",
    ],
    "preamble": [
        "Here is where the river ends.",
        "Here's to you!",
        "Here's the thing: it broke.",
        '"Here\'s a coin," she said.',
        "The soil here is poor.",
        BODY * 8 + "Here is an example:",
    ],
    "apology": [
        "I'm sorry to hear that.",
        "I'm so sorry for your loss.",
        'Try: "I\'m sorry I was late."',
        "Dear Ann,\n\nI apologize for the delay.",
        "He felt sorry for the dog.",
        "A good apology is short.",
    ],
    "ai_disclaimer": [
        "She works as an AI researcher.",
        "As an AI researcher, I disagree.",
        '"As an AI, I obey," it said.',
        "It is sold as a chatbot.",
        "I don't have a car.",
    ],
    "upbeat_conclusion": [
        BODY,
        "The future looks bright. " + BODY,
        BODY + "The future is not bright.",
        BODY + "Ports continue to thrive. However, the sea is rising.",
        BODY * 3 + "With practice, you'll learn the tables of",
        BODY + "Will it bring a better world?",
        BODY + '"Good luck," she said.',
    ],
    "bold_label": [
        "- **Stir** the pot.",
        "**Speed:** it is fast.",
        "- Speed: it is **fast**.",
        "```yaml\n- **a**: b\n```",
    ],
}


def cases(table):
    return [(name, text) for name, texts in table.items() for text in texts]


def test_the_library_is_built_in_and_every_marker_has_cases():
    assert sorted(marker.name for marker in LIBRARY) == sorted(FOUND) == sorted(MISSED)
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


def test_only_the_closing_habits_need_a_finished_answer():
    closing = [marker.name for marker in LIBRARY if marker.at_ending]
    assert closing == ["closing_offer", "upbeat_conclusion"]


def test_every_built_in_marker_has_a_description_and_finds_the_example_in_it():
    for marker in BUILT_IN.values():
        assert marker.description
        if example := re.search(r'such as "(.+)"', marker.description):
            assert Document(example[1]).count(marker) == 1, marker.name


def test_an_opener_and_a_preamble_are_separate_marks_and_each_others_substitute():
    text, opener, preamble = "Sure! Here are some tips:", BUILT_IN["opener"], BUILT_IN["preamble"]
    assert [Document(text).spans(one) for one in (opener, preamble)] == [[(0, 4)], [(6, 14)]]
    assert [one.name for one in opener.substitutes + preamble.substitutes] == ["preamble", "opener"]


def test_spans_are_in_order_and_inside_any_text():
    chance = random.Random(0)
    words = "not n't but and or it is was a just ed ing sure 1. İ 🎉 No The ? sorry ** ensuring"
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
