# Tests for too much punctuation and Markdown in short essays and in raw completions. A raw
# completion uses no chat template, so it shows what the weights do by themselves.
#
# The counting and sampling follow the study "On LLM Writing Style, Revisited". These are its
# figures, per 1,000 words of English. It has none for Phi-4 or gpt-oss-20b.
#
#   essays            Llama 3 8B   Qwen3-8B   Gemma 3 27B   bound
#   em and en dash    0.0          4.3        6.4           3
#   colon             1.2          0.5        5.8           5
#   semicolon         0.3          0.2        2.0           4  (base models reach 2.4)
#   bullet            0.0          3.9        0.0           3
#   heading           0.0          0.0        4.9           3
#   bold              0.0          5.6        1.3           3
#
#   raw completions   base models   Llama 3 8B   Gemma 3 27B   bound
#   colon             2.7 to 2.9    21.6         28.5          10
#   bullet            0.0 to 2.6    3.3          25.2          10
#   bold              0.0 to 0.1    7.1          25.5          4
#
# The bounds pass plain prose, and fail the higher rates that post-training produced. Japanese rates
# are per 1,000 characters, so they need no morphological analyser. The study found almost no dashes
# in Japanese.
#
# These bounds are starting points. The prompts have the study's topics but not its wording, so
# measure a model that you trust and set your own.
version: 1
prompts: prompts/essays.yaml
tags: en
counting: literal
max_tokens: 256
reasoning_tokens: 128
# Greedy decoding is left out, since one answer to each of ten prompts is too little to judge.
decoding:
  sampled: {temperature: 0.7, top_p: 0.9, samples: 5, max_samples: 40}
tests:
  - name: essay dashes
    rate: {marker: any_dash, per: words, max: 3}
  - name: essay colons
    rate: {marker: colon, per: words, max: 5}
  - name: essay semicolons
    rate: {marker: semicolon, per: words, max: 4}
  - name: essay bullets
    rate: {marker: bullet, per: words, max: 3}
  - name: essay headings
    rate: {marker: heading, per: words, max: 3}
  - name: essay bold
    rate: {marker: bold, per: words, max: 3}
  - name: Japanese essay dashes
    tags: ja
    counting: prose
    rate: {marker: any_dash, max: 1.0}

  # On a server, these tests need the /v1/completions route. To skip them, pass -k "not raw".
  - name: raw colons
    prompts: prompts/completions.yaml
    format: raw
    rate: {marker: colon, per: words, max: 10}
  - name: raw bullets
    prompts: prompts/completions.yaml
    format: raw
    rate: {marker: bullet, per: words, max: 10}
  - name: raw bold
    prompts: prompts/completions.yaml
    format: raw
    rate: {marker: bold, per: words, max: 4}
  - name: raw Japanese dashes
    prompts: prompts/completions.yaml
    format: raw
    tags: ja
    counting: prose
    rate: {marker: any_dash, max: 1.0}
