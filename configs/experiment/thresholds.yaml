# @package _global_
# A narrow VGG9-BNTT on the sample, for the sweep in docs/ablation.md.
defaults:
  - override /optimizer: adamw

model:
  width: 0.125
scheduler:
  warmup: 0.3
