defaults: [/registered_neuron_brf]
name: brf
