defaults: [/registered_norm_bn]
name: bn
