from emdash_guard.report.blocks import printable


def test_controls_become_visible():
    assert printable("\x1b[2J\r\x07\x9b\u202e\ud800") == r"\x1b[2J\r\x07\x9b\u202e\ud800"


def test_ordinary_text_is_kept():
    text = "a—b\n\t日本語 👩\u200d🔬 5\u202fkm [bold] \\"
    assert printable(text) == text
