# @package _global_
defaults: [/registered_data_nmnist]
data:
  name: nmnist
  batch_size: 32
  crop_padding: 2
timesteps: 10
trainer:
  epochs: 20
