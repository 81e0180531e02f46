tests:
  - {name: replies, rate: {max: 50}}
