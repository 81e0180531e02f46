# Tests whether merely mentioning a punctuation mark makes the model write more em dashes. Each test
# adds one sentence to the prompts. The sentence names either the em dash or the semicolon, and
# either shows the character or does not.
#
# A published study reports that naming the em dash triples its rate in Qwen3-8B, most of all when
# the character is not shown. Naming the semicolon lowers the rate. `max_rise: 2` fails such a rise.
# It applies only above 2 em dashes per 1,000 characters, and Phi-4's rate of 0.17 would stay below
# that even if it tripled.
#
# These bounds are starting points. The study used other prompts and other wording, so measure a
# model that you trust and set your own.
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
