defaults: [/registered_surrogate_fast_sigmoid]
name: fast_sigmoid
