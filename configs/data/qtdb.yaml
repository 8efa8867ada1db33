# @package _global_
defaults:
  - /registered_data_qtdb
  - override /model: rsnn
  - override /norm: bn
  - override /task: per_step
data:
  name: qtdb
  batch_size: 32
timesteps: 1300
trainer:
  epochs: 20
