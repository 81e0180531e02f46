format: 2
model: serve-model
other_markers: [quay]
markers: {quay: {words: [quay]}}
shape: {architecture: qwen3, layers: 2, hidden: 32, neurons: 32}
fingerprint: '7b0869c0bc2a5cb826bf02b1cfc3990748b6c1d4c69b120c7f925f7e9473e782'
neurons:
  - {layer: 0, index: 7, scale: 0.0}
  - {layer: 1, index: 12, scale: 30.0}
