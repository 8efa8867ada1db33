# @package _global_
# What `snn convert` writes: the model's layers as conversion leaves them.
defaults:
  - /registered_neuron_converted
  - override /norm: none
neuron:
  name: converted
