# @package _global_
defaults: [/registered_neuron_leaky_relu]
timesteps: 1
neuron:
  name: leaky_relu
