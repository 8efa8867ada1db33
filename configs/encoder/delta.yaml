defaults: [/registered_encoder_delta]
name: delta
