"""The other side of generation.py: what a careful user of `model.generate` would write.

Reads its job as JSON on standard input, and prints each response's text and length.
"""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

job = json.load(sys.stdin)
tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype, device_map="auto")
if job["onednn"]:
    from emdash_guard.model.onednn import use_onednn

    use_onednn(model)

torch.manual_seed(0)
prompts = [
    tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    for text in job["prompts"]
]
order = sorted(range(len(prompts)), key=lambda i: len(prompts[i].input_ids))
responses = {}
for start in range(0, len(order), job["batch_size"]):
    chosen = order[start : start + job["batch_size"]]
    batch = tokenizer.pad([prompts[i] for i in chosen], return_tensors="pt").to(model.device)
    output = model.generate(**batch, **job["settings"])
    for i, tokens in zip(chosen, output[:, batch.input_ids.shape[1] :].tolist(), strict=True):
        if tokenizer.eos_token_id in tokens:
            del tokens[tokens.index(tokenizer.eos_token_id) + 1 :]
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        responses[i] = {"prompt": job["prompts"][i], "response": text, "tokens": len(tokens)}
print(json.dumps(list(responses.values())))
