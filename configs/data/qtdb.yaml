# @package _global_
defaults:
  - /registered_data_qtdb
  - override /model: rsnn
  - override /norm: bn
data:
  name: qtdb
  batch_size: 32
timesteps: 1300
trainer:
  epochs: 20
