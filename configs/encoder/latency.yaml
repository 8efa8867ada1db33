defaults: [/registered_encoder_latency]
name: latency
