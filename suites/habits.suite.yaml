# Habits of wording: the built-in markers that docs/markers.md defines. Most are English only.
#
# The essay bounds lie between the rates of base models, which write much as their human sources
# do, and those of chat models. These were counted per 1,000 words in the stylometry study's
# published English essays, 50 for each model:
#
#                   Llama 3   Llama 3.1   Gemma 3  |  Llama 3   Tulu 3   Tulu 3   Gemma 3  |  bound
#                   base      base        base     |  chat      SFT      DPO      chat     |
#   stock_words     4.0       4.1         5.4      |  11.9      12.7     16.5     19.5     |  8
#   stock_phrases   3.6       3.9         6.0      |  10.4      9.3      7.8      2.9      |  7
#   not_x_but_y     0.9       0.5         0.5      |  0.5       1.0      0.8      4.5      |  1.5
#   triad           2.9       2.9         9.6      |  14.1      11.0     9.9      12.0     |  10
#   numbered        0.9       0.8         1.0      |  0.0       1.8      4.2      0.0      |  3
#
# So these three base models pass, and each of the chat models fails at least two bounds. Qwen3-8B's
# base model already writes like a chat model (15.9 stock words), and fails too. In stories,
# Claude Sonnet 4.5, GPT-5 mini and Llama 4 Maverick write not_x_but_y at 1.9, 2.3 and 1.6.
#
# No published English essay or story has an opener, a closing offer or an emoji, so those three
# bounds only leave room for the odd one. A model with the habit is far above them: gpt-oss-20b has
# an emoji in 26% of its 57 published Japanese answers. On these prompts, SmolLM2-360M-Instruct has
# an opener in 16% of 120 answers, and a closing offer in 15% of 163.
#
# These are starting points. Measure a model that you trust, and set your own.
version: 1
# The prompts and decodings are those of the formatting and rates suites, so responses are shared.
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
  # An offer shows only in an answer that ends, so this test alone needs responses of its own.
  - name: closing offers
    prompts: prompts/conversational.yaml
    max_tokens: 768
    decoding:
      sampled: {temperature: 0.7, top_p: 0.9, max_samples: 8}
    share: {marker: closing_offer, max: 10%}
