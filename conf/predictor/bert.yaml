_target_: lpp.perception.bert.Bert
encoder: sentence-transformers/all-MiniLM-L6-v2
epochs: 3
batch_size: 32
learning_rate: 1.5e-4
