defaults: [/registered_norm_tdbn]
name: tdbn
