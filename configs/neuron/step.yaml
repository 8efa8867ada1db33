# @package _global_
defaults: [/registered_neuron_step]
timesteps: 1
neuron:
  name: step
