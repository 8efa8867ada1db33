defaults: [/registered_rule_integer]
name: integer
