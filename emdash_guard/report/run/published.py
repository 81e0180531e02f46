"""Figures that two studies report for known models. None was measured with this tool."""

CAVEAT = (
    "Published figures come from two outside studies, one of the em dash's neurons and one of "
    "stylometry before and after instruction tuning. They used other prompts, and were not "
    "measured with this tool: compare loosely."
)

PROMPT_SETS = ("general", "dash-prone", "conversational")
EM_DASHES = {
    "gpt-oss-20b": ((1.45, 0.31), (2.52, 0.237), (2.36, 0.472)),
    "Qwen3-8B": ((0.71, 0.137), (1.78, 0.153), (2.99, 0.467)),
    "Phi-4": ((0.13, 0.043), (0.17, 0.02), (0.53, 0.144)),
    "R1-0528-Qwen3-8B": ((0.10, 0.034), (0.08, 0.027), (0.09, 0.067)),
    "Qwen3-8B-Base": ((0.06, 0.013), (0.24, 0.027), (0.12, 0.022)),
    "Llama-3.1-8B-Instruct": ((0.0, 0.0), (0.0, 0.0), (0.0, 0.0)),
}
"""For each prompt set: the rate per 1,000 characters, and the share of responses with one."""

ESSAY_MODELS = ("Llama 3 8B", "Qwen3-8B", "Gemma 3 27B")
ESSAYS = {
    "dash": (0.0, 4.3, 6.4),
    "colon": (1.2, 0.5, 5.8),
    "semicolon": (0.3, 0.2, 2.0),
    "bullet": (0.0, 3.9, 0.0),
    "heading": (0.0, 0.0, 4.9),
    "bold": (0.0, 5.6, 1.3),
}
"""Per 1,000 words of the instruction-tuned models' English essays, counted literally."""

CLIFF = {"punchy": 6.26, "plain": 0.0}
"""Qwen3-8B's em dashes per 1,000 characters on matched briefs."""

LADDER = (
    "Published, for Qwen3-8B: a prohibition removes 80% of em dashes, asking for plain prose "
    "removes all, merely mentioning the mark triples them, and neutral suffixes change nothing."
)
PRIMING = (
    "Published, for five models: naming the em dash without showing it raises the rate most, "
    "and naming the semicolon mostly lowers it."
)
