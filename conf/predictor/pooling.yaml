_target_: lpp.perception.pooling.Pooling
width: 256
epochs: 10
learning_rate: 1.0e-3
