from emdash_guard.report.blocks import Passage


def excerpt(before, after):
    passage = Passage("", "", f"{before}—{after}", [(len(before), len(before) + 1)])
    return "".join(text for text, _ in passage.excerpt())


def test_an_excerpt_keeps_its_words_whole():
    words = excerpt("However " * 30, " struggling" * 30).split()
    assert words == ["...", *["However"] * 8, "—", *["struggling"] * 6, "..."]


def test_an_excerpt_of_text_without_spaces_is_still_cut():
    assert excerpt("雨" * 200, "晴" * 200) == f"... {'雨' * 70}—{'晴' * 70} ..."
