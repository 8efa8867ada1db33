name: sltt
