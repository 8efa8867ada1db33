defaults: [/registered_neuron_alif]
name: alif
