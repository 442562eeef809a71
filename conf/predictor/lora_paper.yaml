# The paper's exact recipe: one target, and a greedy reply.
_target_: lpp.perception.lora_paper.PaperLora
cell: 50
rank: 8
alpha: 16
dropout: 0.05
epochs: ${scale.epochs}
batch_size: ${scale.batch_size}
learning_rate: ${scale.learning_rate}
