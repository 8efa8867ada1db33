# @package _global_
defaults: [/registered_neuron_quantized_relu]
timesteps: 1
neuron:
  name: quantized_relu
