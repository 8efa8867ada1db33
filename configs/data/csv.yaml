# @package _global_
defaults:
  - /registered_data_csv
  - override /model: rsnn
  - override /norm: bn
data:
  name: csv
  batch_size: 32
timesteps: 100 # the rows of a window, if the file is one series
trainer:
  epochs: 20
