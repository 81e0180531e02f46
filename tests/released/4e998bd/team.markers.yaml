version: 1
markers:
  jargon:
    inflect: true
    description: "Words: the house style avoids them"
    words:
      - circle back
      - "no"
      - leverage
    substitutes:
      - sign_off
      - colon
  sign_off:
    at: ending
    pattern:
      - '(?i)hope this helps'
      - 'Cheers\b'
