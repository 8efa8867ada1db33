# @package _global_
defaults:
  - /registered_data_csv
  - override /model: rsnn
  - override /norm: bn
data:
  name: csv
  batch_size: 32
timesteps: 100 # the most rows of a sequence, or a window's
trainer:
  epochs: 20
