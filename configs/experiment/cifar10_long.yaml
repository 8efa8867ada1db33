# @package _global_
# experiment=cifar10 for three times the epochs, with more augmentation. See docs/results.md.
defaults:
  - override /data: cifar10
  - override /optimizer: muon

model:
  width: 0.5
data:
  batch_size: 128
  cutout: 8
scheduler:
  warmup: 0.05
trainer:
  epochs: 32
