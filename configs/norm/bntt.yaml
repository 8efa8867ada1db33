defaults: [/registered_norm_bntt]
name: bntt
