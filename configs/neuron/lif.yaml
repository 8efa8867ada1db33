defaults: [/registered_neuron_lif]
name: lif
