defaults: [/registered_norm_tebn]
name: tebn
