# @package _global_
defaults:
  - /registered_data_tonic
  - override /model: vgg11_bntt
data:
  name: tonic
  dataset: DVSGesture
  batch_size: 16
  crop_padding: 4 # and no flip, which would turn a left hand into a right one
timesteps: 16
trainer:
  epochs: 60
