"""What stands in for a response before there is one."""

from rich.text import Text

from emdash_guard.dial.loading import STEPS
from emdash_guard.report.safe_text import printable
from emdash_tui.colours import Ink
from emdash_tui.session import Session
from emdash_tui.widgets.gauge import bar
from emdash_tui.wording import one_line

EXAMPLE = "In one punchy sentence, what is the secret of good coffee?"


def welcome(session: Session, ink: Ink) -> list[Text]:
    model = one_line(session.options.model) if session.options else ""
    if session.load_problem:
        return [
            Text(f"✗ Cannot inspect {model}", ink.hot + ink.strong.without_color),
            Text(printable(session.load_problem)),
            Text("ctrl+q quits.", ink.quiet),
        ]
    if (step := session.loading_step) is not None:
        progress = bar((step + 0.5) / len(STEPS), 24, ink.cool, ink)
        return [
            Text(f"Loading {model}", ink.strong),
            Text.assemble(progress, f"  {step + 1}/{len(STEPS)} {STEPS[step]}"),
            Text(one_line(session.loading_note), ink.quiet),
            Text("Type a prompt meanwhile. It runs as soon as the model is ready.", ink.quiet),
        ]
    keys = (("enter", "answer the prompt"), ("ctrl+t", "paste text"), ("ctrl+o", "open a run"))
    return [
        Text("Why was that dash written, and what would have stopped it?", ink.strong),
        Text(),
        Text("   ").join(Text.assemble((key, ink.warm), " ", does) for key, does in keys),
    ]
