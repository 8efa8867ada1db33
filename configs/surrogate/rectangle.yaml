defaults: [/registered_surrogate_rectangle]
name: rectangle
