defaults: [/registered_surrogate_multi_gaussian]
name: multi_gaussian
