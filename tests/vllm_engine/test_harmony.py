"""A tiny gpt-oss over HTTP, with harmony's own vocabulary and vLLM's own parser.

Its weights are set by hand, so that each token depends on the last alone. A presence penalty takes
it from one channel to the next.
"""

import json
import re

import pytest
import torch
from openai_harmony import load_harmony_encoding
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from emdash_guard.steering.circuit import Circuit, save_circuit
from tests.support.tiny_models import tiny_model
from tests.vllm_engine.servers import serve

WIDTH, ORDINARY = 201_088, 199_998
FOLLOWS = {
    "assistant": {"<|channel|>": 30},
    "<|channel|>": {"analysis": 30, "final": 29},
    "analysis": {"<|message|>": 30},
    "final": {"<|message|>": 30, " ": 20},
    " ": {"<|constrain|>": 30},
    "<|constrain|>": {"json": 30},
    "comment": {"ary": 30},
    "ary": {"<|message|>": 30},
    "<|message|>": {"Rain": 30},
    "Rain": {"—": 30, ",": 25},
    "—": {" vital": 30},
    ",": {" vital": 30, " sun": 25},
    " vital": {"<|end|>": 30, "<|return|>": 29},
    " sun": {"<|return|>": 30},
    "<|end|>": {"<|start|>": 30},
    "<|start|>": {"assistant": 30},
}
ALWAYS = {"—": 4, "<|message|>": 3, "<|channel|>": 3, "<|call|>": 3, " json": 2, '"': 1, "}": 1}
SCHEMA = {"type": "object", "properties": {"s": {"enum": ["a—b", "a!b"]}}, "required": ["s"]}
SCHEMA |= {"additionalProperties": False}
ENCODING = load_harmony_encoding("HarmonyGptOss")


def token(text):
    [found] = ENCODING.encode(text, allowed_special="all")
    return found


def save_model(folder):
    symbols = bytes_to_unicode()
    spelt = (ENCODING._inner.decode_bytes([number]) for number in range(ORDINARY))
    pieces = {"".join(symbols[byte] for byte in piece): n for n, piece in enumerate(spelt)}
    tokenizer = Tokenizer(models.BPE(pieces, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([ENCODING.decode([n]) for n in range(ORDINARY, ORDINARY + 20)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|return|>").save_pretrained(
        folder
    )
    model = tiny_model("gpt_oss", vocab_size=WIDTH, eos_token_id=token("<|return|>"))
    model.generation_config.eos_token_id = [token("<|return|>"), token("<|call|>")]
    inputs, outputs = model.model.embed_tokens.weight.data, model.lm_head.weight.data.zero_()
    for name, parameter in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            parameter.data.zero_()
    inputs.zero_()[:, [0, -1]] = 1
    for column, (last, choices) in enumerate(FOLLOWS.items(), 1):
        inputs[token(last), [column, -1]] = torch.tensor([1.0, 0.0])
        for text, score in choices.items():
            outputs[token(text), column] = score - ALWAYS.get(text, 0)
    for text, score in ALWAYS.items():
        outputs[token(text), 0] = score
    model.model.norm.weight.data.fill_(32**-0.5)
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt-oss")
    save_model(folder / "model")
    neurons = [
        {"layer": 1, "expert": n, "index": 3, "at_mark": 1, "at_contrast": 0} for n in range(4)
    ]
    save_circuit(Circuit(model=str(folder / "model"), neurons=neurons), folder / "circuit.yaml")
    own = [folder / "model", "--circuit", folder / "circuit.yaml", "--guard=ban", "--words=vital"]
    options = (
        "--dtype float32 --enforce-eager --max-model-len 512 --max-num-seqs 2 --block-size 32 "
        "--served-model-name tiny --enable-auto-tool-choice --tool-call-parser openai"
    )
    with serve(own, options.split(), folder) as server:
        yield server


def ask(server, route, stream=False, **fields):
    """The reply's chunks, and its readings."""
    asking = {"input": "Hi", "max_output_tokens": 48}
    if route == "chat/completions":
        asking = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 48}
    body = {"temperature": 0, "presence_penalty": 2, "stream": stream, **asking, **fields}
    reply = server.post(f"/v1/{route}", **body)
    assert reply.ok, reply.text
    events = re.findall(rb"^data: (\{.*)", reply.content, re.M) if stream else [reply.content]
    chunks = [json.loads(event) for event in events]
    return chunks, [one for chunk in chunks for one in chunk.get("emdash", {}).get("tokens", [])]


def said(chunks):
    """The reasoning and the content of a reply from either route."""
    if "choices" in chunks[0]:
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        parts = [choice.get("delta") or choice.get("message") or {} for choice in choices]
        return ["".join(part.get(key) or "" for part in parts) for key in ("reasoning", "content")]
    items = chunks[-1].get("response", chunks[-1])["output"]
    return [
        "".join(part["text"] for item in items if item["type"] == kind for part in item["content"])
        for kind in ("reasoning", "message")
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["chat/completions", "responses"])
def test_the_answer_is_guarded_and_read_and_the_reasoning_is_left_alone(server, route, stream):
    chunks, readings = ask(server, route, stream, vllm_xargs={"emdash_dial": "on"})
    assert said(chunks) == ["Rain— vital", "Rain, sun"]
    for phase, text in (("reasoning", "Rain— vital"), ("answer", "Rain, sun")):
        assert "".join(one["text"] for one in readings if one["phase"] == phase) == text
    assert len({one["dial"] for one in readings}) > 3


def test_commentary_for_the_reader_is_guarded_and_counted(server):
    leaning = {"comment": 10, "analysis": -50, "final": -50, "<|end|>": -5}
    commentary = {"logit_bias": {token(text): bias for text, bias in leaning.items()}}
    assert said(ask(server, "chat/completions", **commentary)[0])[1] == "Rain, sun"
    unguarded = {"vllm_xargs": {"emdash_guard": "off"}, **commentary}
    assert said(ask(server, "chat/completions", **unguarded)[0])[1] == "Rain— vital"
    labels = 'adapter="",circuit="on",guard="off",marker="em_dash",words="off"'
    assert f"emdash_marks_total{{{labels}}} 1.0" in server.get("/metrics").text


@pytest.mark.parametrize("route", ["chat/completions", "responses"])
def test_structured_output_is_left_alone(server, route):
    form = {"name": "s", "schema": SCHEMA}
    bias = {token("analysis"): -50, token("<|return|>"): 5}
    fields = {"text": {"format": {"type": "json_schema", **form}}}
    if route == "chat/completions":
        fields = {"response_format": {"type": "json_schema", "json_schema": form}}
    chunks, _ = ask(
        server, route, stream=route == "responses", presence_penalty=0, logit_bias=bias, **fields
    )
    assert said(chunks)[1].replace(" ", "") == '{"s":"a—b"}'


def test_a_strict_tool_keeps_its_dash_and_the_prose_beside_it_is_guarded(server):
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
    direct = {token("analysis"): -50, token("final"): -50, token(" to"): 40}
    forcing = {"tool_choice": "required", "presence_penalty": 0, "logit_bias": direct}
    [reply], _ = ask(server, "chat/completions", tools=tools, **forcing)
    [call] = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"s": "a—b"}
    assert (
        said(ask(server, "chat/completions", tools=tools, tool_choice="auto")[0])[1] == "Rain, sun"
    )
