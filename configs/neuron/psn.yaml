defaults: [/registered_neuron_psn]
name: psn
