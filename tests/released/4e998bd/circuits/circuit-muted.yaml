format: 1
model: tiny
marker: em_dash
contrast: comma
shape: {architecture: llama, layers: 2, hidden: 64, neurons: 96}
fingerprint: '98da14deb314aad3fbce7158184e78db3dd07b570d3eb8e0f3756be0102b80bf'
neurons:
  - {layer: 0, index: 9, at_mark: 2.301e-05, at_contrast: -2.746, push: 0.1579}  # L0 N9
  - {layer: 1, index: 65, at_mark: -0.1845, at_contrast: -1.649, push: 0.1722}  # L1 N65
  - {layer: 0, index: 53, at_mark: 0.001983, at_contrast: 1.204, push: -0.1735}  # L0 N53
  - {layer: 1, index: 31, at_mark: 0.02361, at_contrast: 1.135, push: -0.1676}  # L1 N31
dial: {low: 0.02539, high: 0.9848, auc: 1.0}
evidence:
  source: generations
  ranking: push
  asked: {max_tokens: 24, reasoning_tokens: 128, format: chat}
  decisions: {mark: 103, contrast: 137}
  steps: []
  stopped: the ranking has a fixed size
  held_out:
    responses: 40
    marks_before: 37
    marks_after: 37
    markers:
      em_dash:
        written: [37, 37]
        expected: [37.0, 37.0]
        removed: {value: -0.0009524, low: -0.5189, high: 0.3404}
    perplexity_rise: {value: 0.002959, low: 4.916e-05, high: 0.005877}
    kl: {value: 0.001156, low: 0.0006397, high: 0.001672}
    worst_text:
      kind: text
      perplexity: {value: 0.002959, low: 4.916e-05, high: 0.005877}
      kl: {value: 0.001156, low: 0.0006397, high: 0.001672}
