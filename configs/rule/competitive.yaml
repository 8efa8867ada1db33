name: competitive
