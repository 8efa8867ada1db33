defaults: [/registered_surrogate_superspike]
name: superspike
