# @package _global_
defaults: [/registered_data_folder]
data:
  name: folder
  batch_size: 32
trainer:
  epochs: 20
