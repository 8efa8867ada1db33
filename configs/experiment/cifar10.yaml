# @package _global_
# VGG9-BNTT at half width on CIFAR-10: the weights in checkpoints/cifar10.pt.
defaults:
  - override /data: cifar10
  - override /optimizer: muon

model:
  width: 0.5
data:
  batch_size: 128
  cutout: 8
optimizer:
  weight_decay: 0.1
scheduler:
  warmup: 0.05
trainer:
  epochs: 28
