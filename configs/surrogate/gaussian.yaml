defaults: [/registered_surrogate_gaussian]
name: gaussian
