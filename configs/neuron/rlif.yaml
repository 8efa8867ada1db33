defaults: [/registered_neuron_rlif]
name: rlif
