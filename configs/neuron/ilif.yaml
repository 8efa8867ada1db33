defaults: [/registered_neuron_ilif]
name: ilif
