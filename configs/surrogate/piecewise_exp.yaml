defaults: [/registered_surrogate_piecewise_exp]
name: piecewise_exp
