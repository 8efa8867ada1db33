defaults: [/registered_neuron_adlif]
name: adlif
