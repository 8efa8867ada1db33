defaults: [/registered_neuron_if]
name: if
