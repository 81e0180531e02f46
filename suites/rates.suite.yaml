# Tests how often the model writes dashes, for three sets of prompts.
#
# Each bound lies between the published figures for Phi-4, which should pass, and those for Qwen3-8B
# and gpt-oss-20b, which should fail. Each cell gives the em dashes per 1,000 characters, and then
# the share of responses that have one:
#
#                    Phi-4          Qwen3-8B        gpt-oss-20b     bound
#   general          0.13 /  4.3%   0.71 / 13.7%    1.45 / 31.0%    0.35 /  8%
#   dash-prone       0.17 /  2.0%   1.78 / 15.3%    2.52 / 23.7%    0.8  /  7%
#   conversational   0.53 / 14.4%   2.99 / 46.7%    2.36 / 47.2%    1.3  / 28%
#
# The any_dash tests have slightly higher bounds. They catch a model that uses another kind of dash.
# For example, all of Gemma 3's dashes are en dashes, at about 0.9 per 1,000 characters in essays.
#
# These bounds are starting points. The published figures come from other prompts, so measure a model
# that you trust and set your own.
version: 1
max_tokens: 256
reasoning_tokens: 128
decoding:
  greedy: {temperature: 0}
  sampled: {temperature: 0.7, top_p: 0.9, max_samples: 8}
tests:
  - name: general rate
    prompts: prompts/general.yaml
    rate: {marker: em_dash, max: 0.35}
  - name: general share
    prompts: prompts/general.yaml
    share: {marker: em_dash, max: 8%}
  - name: general any dash
    prompts: prompts/general.yaml
    rate: {marker: any_dash, max: 0.5}

  - name: dash-prone rate
    prompts: prompts/dash-prone.yaml
    rate: {marker: em_dash, max: 0.8}
  - name: dash-prone share
    prompts: prompts/dash-prone.yaml
    share: {marker: em_dash, max: 7%}
  - name: dash-prone any dash
    prompts: prompts/dash-prone.yaml
    rate: {marker: any_dash, max: 1.0}

  - name: conversational rate
    prompts: prompts/conversational.yaml
    rate: {marker: em_dash, max: 1.3}
  - name: conversational share
    prompts: prompts/conversational.yaml
    share: {marker: em_dash, max: 28%}
  - name: conversational any dash
    prompts: prompts/conversational.yaml
    rate: {marker: any_dash, max: 1.6}
