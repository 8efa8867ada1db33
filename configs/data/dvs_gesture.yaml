# @package _global_
defaults: [/registered_data_tonic]
data:
  name: tonic
  dataset: DVSGesture
  batch_size: 16
  crop_padding: 4 # and no flip, which would turn a left hand into a right one
trainer:
  epochs: 60
