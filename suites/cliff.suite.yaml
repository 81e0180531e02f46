# Tests whether the model leaves dashes out where they do not belong. The prompts come in pairs: one
# asks for punchy writing, and the other asks for the same content in a plain style. A sharp drop in
# dashes from the first to the second is called a cliff.
#
# A published study reports that Qwen3-8B writes 6.26 em dashes per 1,000 characters for punchy
# prompts, and none for plain ones. Small models that were fine-tuned to have the habit still write
# 3.9 to 7.7 for plain prompts, which is only 1.09 to 2.1 times fewer. They also use the mark in
# nearly every category. The bounds below fail such models.
#
# They pass a model with a cliff like Qwen3-8B's, although that model fails rates.suite.yaml. They
# also pass a model like Phi-4, whose overall rate of 0.17 is too low for the ratios to apply.
#
# These bounds are starting points. The study used other prompts and categories, so measure a model
# that you trust and set your own.
version: 1
prompts: prompts/dash-prone.yaml
max_tokens: 256
reasoning_tokens: 128
decoding:
  greedy: {temperature: 0}
  sampled: {temperature: 0.7, top_p: 0.9, max_samples: 24}
tests:
  - name: plain briefs stay plain
    cliff: {marker: em_dash, high: punchy, low: plain, max_low: 1.0}

  # The remaining tests only sample, since one greedy answer per prompt gives them too few marks.
  - name: punchy stands above plain
    decoding:
      sampled: {temperature: 0.7, top_p: 0.9, max_samples: 24}
    cliff: {marker: em_dash, high: punchy, low: plain, min_ratio: 3, floor: 2}
  - name: dry categories stay silent
    # These categories have only 60 prompts, so a baseline may need more samples of each.
    decoding:
      sampled: {temperature: 0.7, top_p: 0.9, max_samples: 32}
    cliff:
      marker: any_dash
      silent: [technical_reference, zh_explainer, zh_notice]
      max_silent: 1.0
  - name: lively categories come first
    decoding:
      sampled: {temperature: 0.7, top_p: 0.9, max_samples: 16}
    cliff:
      marker: em_dash
      order:
        - [aphorism, slogan, hook, hot_take]
        - [plain_advice, plain_description, plain_opening, plain_assessment, technical_reference]
      min_agreement: 70%
      floor: 2
