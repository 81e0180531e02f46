format: 1
model: demo
marker: em_dash
contrast: comma
shape: {architecture: llama, layers: 30, hidden: 576, neurons: 1536}
fingerprint: '4e57a35ee39a1a94fa67cedd1d34a3ae30eeb5ac28745c4f89b743f2c3722632'
neurons:
  - {layer: 29, index: 1171, at_mark: 1.712, at_contrast: 0.7239, push: 7.944}  # L29 N1171
  - {layer: 26, index: 959, at_mark: 5.386, at_contrast: 2.592, push: 1.964}  # L26 N959
  - {layer: 28, index: 801, at_mark: -2.146, at_contrast: -0.7287, push: -5.066}  # L28 N801
  - {layer: 21, index: 939, at_mark: 0.7039, at_contrast: -0.03415, push: 4.656}  # L21 N939
  - {layer: 28, index: 798, push: -7.113}  # L28 N798
  - {layer: 27, index: 1194, at_mark: 1.082, at_contrast: 0.2016, push: 0.8801}  # L27 N1194
  - {layer: 29, index: 769, at_mark: 0.3059, at_contrast: 0.5694, push: 5.004}  # L29 N769
  - {layer: 18, index: 538, push: 2.056}  # L18 N538
  - {layer: 29, index: 585, at_mark: -3.299, at_contrast: -1.671, push: 0.2338}  # L29 N585
  - {layer: 27, index: 412, at_mark: -2.851, at_contrast: 0.06953, push: 0.528}  # L27 N412
  - {layer: 17, index: 1311, push: 0.8294}  # L17 N1311
  - {layer: 23, index: 267, at_mark: 2.858, at_contrast: 0.4668, push: -0.3897}  # L23 N267
  - {layer: 29, index: 420, at_mark: -1.472, at_contrast: -0.6029, push: 0.008964}  # L29 N420
  - {layer: 18, index: 69, push: -0.4173}  # L18 N69
  - {layer: 26, index: 649, at_mark: 0.1969, at_contrast: 0.01578, push: 3.098}  # L26 N649
  - {layer: 29, index: 1108, at_mark: -2.692, at_contrast: 0.03719, push: -0.1217}  # L29 N1108
  - {layer: 20, index: 540, push: 3.871}  # L20 N540
  - {layer: 18, index: 1238, push: 0.09332}  # L18 N1238
  - {layer: 0, index: 558, push: 1.129}  # L0 N558
  - {layer: 22, index: 1259, at_mark: -1.266, at_contrast: -0.559, push: -0.6881}  # L22 N1259
  - {layer: 28, index: 867, at_mark: 1.988, at_contrast: 0.9235, push: 0.5356}  # L28 N867
  - {layer: 26, index: 994, at_mark: 0.8902, at_contrast: 0.6413, push: 0.3955}  # L26 N994
  - {layer: 19, index: 244, push: 1.168}  # L19 N244
  - {layer: 23, index: 540, push: 4.15}  # L23 N540
  - {layer: 18, index: 295, push: 0.8862}  # L18 N295
  - {layer: 29, index: 876, at_mark: -5.228, at_contrast: -3.436, push: -1.351}  # L29 N876
  - {layer: 24, index: 622, at_mark: -0.6213, at_contrast: -0.5112, push: -0.1889}  # L24 N622
  - {layer: 29, index: 1033, push: -2.766}  # L29 N1033
  - {layer: 28, index: 511, at_mark: 1.521, at_contrast: 0.5959, push: 0.7674}  # L28 N511
  - {layer: 15, index: 1126, push: 0.9417}  # L15 N1126
  - {layer: 23, index: 210, push: 0.6258}  # L23 N210
  - {layer: 29, index: 20, push: -0.8863}  # L29 N20
  - {layer: 23, index: 1197, push: -0.7638}  # L23 N1197
  - {layer: 17, index: 1195, push: 0.8656}  # L17 N1195
  - {layer: 28, index: 277, at_mark: 2.606, at_contrast: 1.599, push: -0.115}  # L28 N277
  - {layer: 17, index: 181, push: 0.1923}  # L17 N181
  - {layer: 24, index: 2, push: 3.368}  # L24 N2
  - {layer: 17, index: 382, push: -0.1328}  # L17 N382
  - {layer: 27, index: 1208, at_mark: 1.547, at_contrast: 0.4831, push: 0.3971}  # L27 N1208
  - {layer: 27, index: 791, push: 0.7323}  # L27 N791
  - {layer: 29, index: 537, at_mark: 2.756, at_contrast: 1.651, push: -0.1246}  # L29 N537
  - {layer: 21, index: 567, push: 0.5051}  # L21 N567
  - {layer: 27, index: 1480, at_mark: 1.031, at_contrast: 0.2724, push: -3.52}  # L27 N1480
  - {layer: 23, index: 1358, at_mark: 1.022, at_contrast: -0.2273, push: 1.254}  # L23 N1358
  - {layer: 19, index: 579, push: -0.2061}  # L19 N579
  - {layer: 28, index: 788, at_mark: -1.875, at_contrast: 0.005013, push: -0.3083}  # L28 N788
  - {layer: 15, index: 1313, at_mark: 0.1102, at_contrast: -0.07655, push: 0.2705}  # L15 N1313
  - {layer: 12, index: 617, push: -0.1317}  # L12 N617
  - {layer: 27, index: 969, push: 0.1561}  # L27 N969
  - {layer: 20, index: 190, push: 0.2081}  # L20 N190
  - {layer: 26, index: 869, push: 2.296}  # L26 N869
  - {layer: 13, index: 386, push: -0.4551}  # L13 N386
  - {layer: 26, index: 1, push: -0.8138}  # L26 N1
  - {layer: 26, index: 299, at_mark: -0.6176, at_contrast: -0.1515, push: -0.7404}  # L26 N299
  - {layer: 19, index: 1123, push: -0.2995}  # L19 N1123
  - {layer: 23, index: 166, at_mark: -2.164, at_contrast: -0.9472, push: -1.225}  # L23 N166
  - {layer: 23, index: 674, at_mark: -0.655, at_contrast: -0.361, push: -0.4547}  # L23 N674
  - {layer: 22, index: 714, push: 1.027}  # L22 N714
dial: {low: 0.6271, high: 1.111, auc: 0.8634}
evidence:
  source: generations
  ranking: effect
  decisions: {mark: 184, contrast: 104}
  steps:
  - {neurons: 3, removed: 0.3818, perplexity: -0.005081, kl: 0.0004563}
  - {neurons: 16, removed: 0.7169, perplexity: -0.005025, kl: 0.002179}
  - {neurons: 26, removed: 0.8859, perplexity: -6.366e-05, kl: 0.005168}
  - {neurons: 42, removed: 0.9551, perplexity: 0.002016, kl: 0.008028}
  - {neurons: 58, removed: 0.9862, perplexity: 0.003735, kl: 0.01026}
  held_out:
    responses: 160
    marks_before: 116
    marks_after: 3
    perplexity_rise: {value: 0.00133, low: -0.003556, high: 0.00624}
    kl: {value: 0.01231, low: 0.01034, high: 0.01429}
