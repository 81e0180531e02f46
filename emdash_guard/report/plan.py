"""What `--emdash-plan` prints."""

from collections.abc import Sequence

from emdash_guard.gate.planning import RunPlan
from emdash_guard.report.blocks import Block, Page, Section, Table, Text, counted


def plan_page(plan: RunPlan, cap: int | None, notes: Sequence[str]) -> Page:
    sides = plan.least, plan.most
    least, most = (cost.requests for cost in sides)
    written = plan.most.answer_tokens + plan.most.reasoning_tokens
    figures = {
        "responses needed": [cost.responses for cost in sides],
        "already cached": [cost.cached for cost in sides],
        "requests to send": [least, most],
        "prompt tokens, about": [cost.prompt_tokens for cost in sides],
        "answer tokens, up to": [cost.answer_tokens for cost in sides],
        "reasoning tokens, up to": [cost.reasoning_tokens for cost in sides],
    }
    rows = [[name, *(f"{number:,}" for number in both)] for name, both in figures.items()]
    blocks: list[Block] = [
        Table(["", "least", "most"], rows),
        Text("The least is for tests that are all settled in their first round.", "muted"),
        Text(
            f"The most is a ceiling that includes retries: the run stops before it goes past "
            f"{most:,} requests or {written:,} written tokens.",
            "muted",
        ),
        Text("A model that does not reason spends no reasoning tokens.", "muted"),
    ]
    if cap is not None and cap < plan.most.responses - plan.most.cached:
        outcome = "will" if cap < least else "may"
        blocks.append(Text(f"--emdash-max-requests={cap} {outcome} stop this run.", "unsure"))
    blocks += [Text(note, "unsure") for note in notes]
    headline = (
        f"{counted(plan.tests, 'test')} would send {least:,} to {most:,} requests. "
        "Nothing was sent, and there is no verdict."
    )
    return Page("The plan", [Section("", blocks)], Text(headline))
