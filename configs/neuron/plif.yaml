defaults: [/registered_neuron_plif]
name: plif
