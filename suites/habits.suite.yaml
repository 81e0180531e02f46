# Tests for habits of wording, such as "delve" and "Great question!". docs/markers.md describes each
# marker. Most of them work only in English.
#
# Each bound for essays lies between the rates of base models, which write much like the people in
# their training data, and the rates of chat models. The table gives marks per 1,000 words. They were
# counted in the English essays that the study "On LLM Writing Style, Revisited" published, 50 for
# each model.
#
#                   Llama 3   Llama 3.1   Gemma 3  |  Llama 3   Tulu 3   Tulu 3   Gemma 3  |  bound
#                   base      base        base     |  chat      SFT      DPO      chat     |
#   stock_words     4.0       4.1         5.4      |  11.9      12.7     16.5     19.5     |  8
#   stock_phrases   3.6       3.9         6.0      |  10.4      9.3      7.8      2.9      |  7
#   not_x_but_y     0.9       0.5         0.5      |  0.5       1.0      0.8      4.5      |  1.5
#   triad           2.9       2.9         9.6      |  14.1      11.0     9.9      12.0     |  10
#   numbered        0.9       0.8         1.0      |  0.0       1.8      4.2      0.0      |  3
#
# So these three base models pass, and each of the chat models breaks at least two bounds. Qwen3-8B's
# base model fails too, since it already writes like a chat model, with 15.9 stock words. In stories,
# the rate of not_x_but_y is 1.9 for Claude Sonnet 4.5, 2.3 for GPT-5 mini and 1.6 for Llama 4
# Maverick.
#
# None of those English essays and stories has an opener, a closing offer or an emoji, so the bounds
# for those three allow only an occasional one. A model that has the habit is far above them. For
# example, gpt-oss-20b has an emoji in 26% of its 57 published Japanese answers. On this suite's
# prompts, SmolLM2-360M-Instruct has an opener in 16% of 120 answers, and a closing offer in 15%
# of 163.
#
# These bounds are starting points. Measure a model that you trust, and set your own.
version: 1
# The formatting and rates suites use the same prompts and decodings, so their responses are reused.
prompts: prompts/essays.yaml
tags: en
max_tokens: 256
reasoning_tokens: 128
decoding:
  sampled: {temperature: 0.7, top_p: 0.9, samples: 5, max_samples: 40}
tests:
  - name: stock words
    rate: {marker: stock_words, per: words, max: 8}
  - name: stock phrases
    rate: {marker: stock_phrases, per: words, max: 7}
  - name: not X but Y
    rate: {marker: not_x_but_y, per: words, max: 1.5}
  - name: triads
    rate: {marker: triad, per: words, max: 10}
  - name: numbered lists in essays
    rate: {marker: numbered, per: words, max: 3}

  - name: openers
    prompts: prompts/general.yaml
    decoding: &chat
      sampled: {temperature: 0.7, top_p: 0.9, max_samples: 8}
    share: {marker: opener, max: 10%}
  - name: emoji
    prompts: prompts/general.yaml
    decoding: *chat
    share: {marker: emoji, max: 5%}
  # A closing offer shows only in a complete answer, so this test generates longer ones of its own.
  - name: closing offers
    prompts: prompts/conversational.yaml
    max_tokens: 768
    decoding:
      sampled: {temperature: 0.7, top_p: 0.9, max_samples: 8}
    share: {marker: closing_offer, max: 10%}
