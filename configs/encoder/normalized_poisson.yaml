defaults: [/registered_encoder_normalized_poisson]
name: normalized_poisson
