# Whether the model knows where dashes do not belong.
#
# On matched briefs Qwen3-8B is reported to write 6.26 em dashes per 1,000 characters when asked
# to be punchy and none when asked to be plain. Small fine-tunes with the habit write 3.9 to 7.7
# on the plain side, only 1.09 to 2.1 times fewer, and use the mark in nearly every category.
# The bounds fail such a slope. They pass a clean edge like Qwen3-8B's (rates.suite.yaml is what
# fails that model) and a model like Phi-4, at 0.17 overall, which stays under the floors.
#
# These are starting points. The study's prompts and categories differ from ours, so measure a
# model that you trust and set your own.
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

  # The rest rests on too few marks to judge on one greedy answer a prompt.
  - name: punchy stands above plain
    decoding:
      sampled: {temperature: 0.7, top_p: 0.9, max_samples: 24}
    cliff: {marker: em_dash, high: punchy, low: plain, min_ratio: 3, floor: 2}
  - name: dry categories stay silent
    # These are 60 prompts, so a baseline may need more samples of each.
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
