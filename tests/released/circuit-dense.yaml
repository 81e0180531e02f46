format: 1
model: serve-model
marker: em_dash
contrast: comma
shape: {architecture: qwen3, layers: 2, hidden: 32, neurons: 32}
fingerprint: '7b0869c0bc2a5cb826bf02b1cfc3990748b6c1d4c69b120c7f925f7e9473e782'
neurons:
  - {layer: 0, index: 7, at_mark: 1.5, at_contrast: -0.5, push: 0.00457}  # L0 N7
  - {layer: 1, index: 12, clamp: 6.0, at_mark: 0.1, at_contrast: 2.0, push: -0.08861}  # L1 N12
dial: {low: 0.5, high: 0.8}
