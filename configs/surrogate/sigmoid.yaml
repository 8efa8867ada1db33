defaults: [/registered_surrogate_sigmoid]
name: sigmoid
