defaults: [/registered_encoder_poisson]
name: poisson
