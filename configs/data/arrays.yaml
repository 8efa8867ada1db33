# @package _global_
defaults: [/registered_data_arrays]
data:
  name: arrays
  batch_size: 32
trainer:
  epochs: 20
