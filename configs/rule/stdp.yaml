defaults: [/registered_rule_stdp]
name: stdp
