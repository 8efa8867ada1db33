# @package _global_
defaults: [/registered_data_tonic]
data:
  name: tonic
  dataset: SHD
  batch_size: 64
trainer:
  epochs: 50
