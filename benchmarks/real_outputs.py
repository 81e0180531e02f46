"""Real model outputs, mostly public ones kept beside the checkout, split by prompt in three."""

import argparse
import hashlib
from pathlib import Path
from typing import NamedTuple

from emdash_guard.records.responses import read_responses

STORIES = {
    "claude": "slopscore_claude-sonnet-4-5.json",
    "gpt": "slopscore_gpt-5-mini.json",
    "llama": "slopscore_llama-4-maverick.json",
}
ESSAYS = ("stylometry_base_vs_instruct.json", "stylometry_tulu3_base_sft_dpo.json")
JAPANESE = "shaberi_ja_gpt-oss-20b_harmony.jsonl"
# The public outputs are no chat, so these are answers that the gate drew to the shipped prompts.
RECORDED = Path(__file__).with_name("recorded")
# Answers to chat_habits.prompts.yaml, which are full of apologies and offers of help.
CHAT_HABITS = "habits/smollm2-135m.jsonl"
PARTS = ("tuning",) * 4 + ("held-out",) * 3 + ("reserve",) * 3


class Output(NamedTuple):
    file: str
    row: int
    model: str
    prompt: str
    text: str

    @property
    def part(self) -> str:
        return PARTS[int(hashlib.sha256(self.prompt.encode()).hexdigest(), 16) % len(PARTS)]


def add_data_option(parser: argparse.ArgumentParser) -> None:
    beside = Path(__file__).resolve().parents[2] / "shared" / "data"
    parser.add_argument("--data", type=Path, default=beside, help="the folder of public outputs")


def read_outputs(folder: Path, *files: str) -> list[Output]:
    """The answers that are not blank."""
    return [
        Output(
            file, row, response.record.get("model", file), response.prompt or "", response.answer
        )
        for file in files
        for row, response in enumerate(read_responses(folder / file))
        if response.answer.strip()
    ]


def read_all(folder: Path) -> list[Output]:
    chats = read_outputs(RECORDED, *sorted(path.name for path in RECORDED.glob("*.jsonl")))
    return read_outputs(folder, *STORIES.values(), *ESSAYS, JAPANESE) + chats
