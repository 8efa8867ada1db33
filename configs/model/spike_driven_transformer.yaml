defaults: [/registered_model_spike_driven_transformer]
name: spike_driven_transformer
