# @package _global_
defaults:
  - /registered_data_tonic
  - override /model: rsnn
  - override /norm: bn
data:
  name: tonic
  dataset: SHD
  batch_size: 64
timesteps: 100
trainer:
  epochs: 50
