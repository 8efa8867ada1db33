defaults: [/registered_optimizer_muon]
name: muon
