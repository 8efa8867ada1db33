defaults: [/registered_model_spikformer]
name: spikformer
