# @package _global_
defaults: [/registered_data_nmnist]
data:
  name: nmnist
  batch_size: 32
  crop_padding: 2
trainer:
  epochs: 20
