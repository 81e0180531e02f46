format: 2
model: tiny
marker: em_dash
contrast: comma
other_markers:
- ending
- words
markers:
  ending:
    inflect: false
    pattern: [fog\.]
  words:
    words: [oak]
    inflect: false
shape: {architecture: llama, layers: 2, hidden: 64, neurons: 96}
fingerprint: '98da14deb314aad3fbce7158184e78db3dd07b570d3eb8e0f3756be0102b80bf'
neurons:
  - {layer: 0, index: 43, scale: 3.0, at_mark: 0.7955, at_contrast: -0.09991, push: 0.01708}  # L0 N43
  - {layer: 1, index: 24, scale: -1.0, at_mark: -0.7262, at_contrast: 0.07949, push: -0.04709}  # L1 N24
  - {layer: 0, index: 44, scale: -1.0, at_mark: -0.762, at_contrast: 0.03614, push: -0.0923}  # L0 N44
  - {layer: 1, index: 11, scale: -1.0, at_mark: -1.207, at_contrast: 0.014, push: -0.0293}  # L1 N11
  - {layer: 0, index: 3, scale: -1.0, at_mark: -0.7797, at_contrast: 0.03315, push: 9.434e-06}  # L0 N3
  - {layer: 0, index: 54, scale: -1.0, at_mark: 0.05448, at_contrast: 0.03501, push: -0.0003559}  # L0 N54
  - {layer: 1, index: 49, scale: -1.0, at_mark: 0.182, at_contrast: 0.003257, push: -0.03657}  # L1 N49
  - {layer: 1, index: 86, scale: -1.0, at_mark: 0.3266, at_contrast: -0.05867, push: -0.143}  # L1 N86
dial: {low: 0.04908, high: 0.915, auc: 1.0}
evidence:
  source: generations
  ranking: effect
  asked: {max_tokens: 24, reasoning_tokens: 128, format: chat}
  decisions: {mark: 286, contrast: 354}
  steps:
  - {neurons: 8, removed: -0.0142, perplexity: 0.001032, kl: 0.00141}
  - {neurons: 8, removed: 0.02324, perplexity: 0.0006498, kl: 0.0005558}
  - {neurons: 8, removed: 0.01107, perplexity: -0.0001219, kl: 0.0003466}
  - {neurons: 8, removed: -0.0009396, perplexity: 0.009558, kl: 0.003561}
  - {neurons: 8, removed: -0.00239, perplexity: -0.0009535, kl: 0.0004078}
  - {neurons: 8, removed: -0.00239, perplexity: -0.0009535, kl: 0.0004078}
  stopped: it ran out of neurons, with 2.3% removed on the replay. Raise --size
  held_out:
    responses: 40
    marks_before: 37
    marks_after: 29
    markers:
      em_dash:
        written: [37, 29]
        expected: [37.0, 26.39]
        removed: {value: 0.2807, low: -0.1391, high: 0.538}
      ending:
        written: [6, 7]
        expected: [6.0, 7.0]
        removed: {value: -0.1767, low: -3.915, high: 0.6964}
      words:
        written: [13, 12]
        expected: [13.0, 12.0]
        removed: {value: 0.06895, low: -1.655, high: 0.6981}
    perplexity_rise: {value: 0.001444, low: -0.005122, high: 0.008055}
    kl: {value: 0.0009972, low: 0.0004099, high: 0.001584}
    worst_text:
      kind: text
      perplexity: {value: 0.001444, low: -0.005122, high: 0.008055}
      kl: {value: 0.0009972, low: 0.0004099, high: 0.001584}
