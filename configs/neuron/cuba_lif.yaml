defaults: [/registered_neuron_cuba_lif]
name: cuba_lif
