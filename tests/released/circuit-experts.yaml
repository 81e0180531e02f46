format: 1
model: tiny-gpt-oss
marker: em_dash
contrast: comma
shape: {architecture: gpt_oss, layers: 2, hidden: 64, neurons: 96, experts: 4}
neurons:
  - {layer: 0, expert: 3, index: 7}  # L0 E3 N7
  - {layer: 1, expert: 0, index: 95, clamp: -1.5}  # L1 E0 N95
