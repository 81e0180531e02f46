# The markers of this run.
version: 1
markers:
  nautical:
    inflect: true
    words:
      - harbour
      - grey water
