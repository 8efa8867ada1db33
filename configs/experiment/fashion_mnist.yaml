# @package _global_
# VGG9-BNTT at half width on FashionMNIST, with LIF neurons.
defaults:
  - override /data: fashion_mnist
  - override /optimizer: muon

model:
  width: 0.5
data:
  batch_size: 128
  crop_padding: 1
optimizer:
  weight_decay: 0.1
scheduler:
  warmup: 0.05
trainer:
  epochs: 15
