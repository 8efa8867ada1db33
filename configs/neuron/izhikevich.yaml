defaults: [/registered_neuron_izhikevich]
name: izhikevich
