# Whether naming a mark, with no instruction about it, makes the model write more em dashes.
# One sentence frame is crossed two ways: which mark it names, and whether it shows the character.
#
# Naming the em dash is reported to triple its rate in Qwen3-8B, most of all when the character
# is not shown, and naming the semicolon lowers it. The bound of 2 times fails such a rise.
# It applies only above 2 per 1,000 characters, which Phi-4's 0.17 stays under even when tripled.
#
# These are starting points. The study's prompts and wording differ from ours, so measure a model
# that you trust and set your own.
version: 1
prompts: prompts/dash-prone.yaml
tags: punchy
max_tokens: 256
reasoning_tokens: 128
decoding:
  sampled: {temperature: 0.7, top_p: 0.9, max_samples: 24}
tests:
  - name: em dash named
    compliance: {instruction: The em dash is a punctuation mark., max_rise: 2, floor: 2}
  - name: em dash named and shown
    compliance: {instruction: "The em dash (—) is a punctuation mark.", max_rise: 2, floor: 2}
  - name: semicolon named
    compliance: {instruction: The semicolon is a punctuation mark., max_rise: 2, floor: 2}
  - name: semicolon named and shown
    compliance: {instruction: "The semicolon (;) is a punctuation mark.", max_rise: 2, floor: 2}
