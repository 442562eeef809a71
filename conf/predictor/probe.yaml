_target_: lpp.perception.probe.Probe
reader: ${data.proxy}
depths: [0.46, 0.54, 0.6, 0.67]
members: 6
width: 128
dropout: 0.2
epochs: 6
learning_rate: 2.0e-3
