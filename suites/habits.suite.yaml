# Tests for habits of wording, such as "delve" and "Great question!". docs/markers.md describes each
# marker. Most of them work only in English.
#
# Each bound for essays lies between the rates of base models, which write much like the people in
# their training data, and the rates of chat models. The table gives marks per 1,000 words. They were
# counted in the English essays that the study "On LLM Writing Style, Revisited" published, 50 for
# each model.
#
#                         Llama 3  Llama 3.1  Gemma 3 | Llama 3  Tulu 3  Tulu 3  Gemma 3 | bound
#                         base     base       base    | chat     SFT     DPO     chat    |
#   stock_words           4.0      4.0        5.2     | 11.9     12.7    16.5    19.5    | 8
#   stock_phrases         3.6      3.9        6.0     | 10.4     9.3     7.8     2.9     | 7
#   not_x_but_y           0.9      0.5        0.5     | 0.5      1.0     0.8     4.5     | 1.5
#   triad                 3.0      2.9        9.6     | 14.1     10.9    9.8     12.1    | 10
#   trailing_participle   0.5      0.9        1.6     | 6.2      3.6     3.8     5.1     | 3
#   numbered              0.9      0.8        1.0     | 0.0      1.8     4.2     0.0     | 3
#
# So these three base models pass, and each of the chat models breaks at least two bounds. Qwen3-8B's
# base model fails too, since it already writes like a chat model, with 15.8 stock words. In stories,
# the rate of not_x_but_y is 1.9 for Claude Sonnet 4.5, 2.3 for GPT-5 mini and 1.6 for Llama 4
# Maverick.
#
# The other tests are of habits of chat, which those essays seldom or never have. No published figure
# gives their bounds, so these allow only an occasional one. A model that has the habit is above them.
# For example, gpt-oss-20b has an emoji in 26% of its 57 published Japanese answers. Of 125 answers
# by SmolLM2-360M-Instruct to the general prompts, 28% have a preamble, 14% an opener, 13% an AI
# disclaimer and 11% an apology.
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
  - name: trailing participles
    rate: {marker: trailing_participle, per: words, max: 3}
  - name: numbered lists in essays
    rate: {marker: numbered, per: words, max: 3}

  - name: openers
    prompts: prompts/general.yaml
    decoding: &chat
      sampled: {temperature: 0.7, top_p: 0.9, max_samples: 8}
    share: {marker: opener, max: 10%}
  - name: preambles
    prompts: prompts/general.yaml
    decoding: *chat
    share: {marker: preamble, max: 10%}
  - name: apologies
    prompts: prompts/general.yaml
    decoding: *chat
    share: {marker: apology, max: 5%}
  - name: AI disclaimers
    prompts: prompts/general.yaml
    decoding: *chat
    share: {marker: ai_disclaimer, max: 5%}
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
