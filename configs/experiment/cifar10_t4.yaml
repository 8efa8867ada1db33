# @package _global_
# VGG9-BNTT with a latency of 4 steps, by integer pre-training: the figure in docs/results.md.
defaults:
  - override /data: cifar10
  - override /neuron: precharged_if
  - override /optimizer: muon
  - override /scheduler: linear
  - override /rule: integer

model:
  width: 0.75
surrogate:
  scale: 1.0
rule:
  share: 0.93
data:
  batch_size: 256
  cutout: 8
  val_fraction: 0.03
optimizer:
  lr: 0.005
  conv_lr_factor: 4.0
  weight_decay: 0.1
  betas: [0.85, 0.99]
scheduler:
  warmup: 0.02
trainer:
  epochs: 55
