# @package _global_
defaults: [/registered_data_torchvision]
data:
  name: torchvision
  dataset: KMNIST # a class of torchvision.datasets
  options: {} # its other arguments, as in +data.options.split=letters
trainer:
  epochs: 20
