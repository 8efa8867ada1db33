# @package _global_
defaults: [/registered_neuron_qcfs]
timesteps: 1
neuron:
  name: qcfs
