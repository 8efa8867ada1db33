defaults: [/registered_neuron_precharged_if]
name: precharged_if
