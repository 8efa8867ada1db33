defaults: [/registered_neuron_se_adlif]
name: se_adlif
