_target_: lpp.perception.len_token.LenToken
rank: 8
alpha: 16
dropout: 0.05
epochs: ${scale.epochs}
batch_size: ${scale.batch_size}
learning_rate: ${scale.learning_rate}
