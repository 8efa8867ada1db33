# @package _global_
defaults: [/registered_neuron_topk_tanh]
timesteps: 1
neuron:
  name: topk_tanh
