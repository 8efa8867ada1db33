# @package _global_
defaults:
  - /registered_data_tonic
  - override /model: vgg11_bntt
data:
  name: tonic
  dataset: CIFAR10DVS
  test_fraction: 0.1
  batch_size: 16
  crop_padding: 4
  flip: true
timesteps: 10
trainer:
  epochs: 60
