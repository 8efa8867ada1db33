name: bptt
