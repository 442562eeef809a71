_target_: lpp.perception.lora.Lora
cell: 1 # 50 rounds the estimate up, as the paper does
rank: 8
alpha: 16
dropout: 0.0
epochs: ${scale.epochs}
batch_size: 8
learning_rate: ${scale.lora_learning_rate}
