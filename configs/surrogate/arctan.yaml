defaults: [/registered_surrogate_arctan]
name: arctan
