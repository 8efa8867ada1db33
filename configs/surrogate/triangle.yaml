defaults: [/registered_surrogate_triangle]
name: triangle
