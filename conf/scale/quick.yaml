# Sized for a laptop.
name: quick
sample_limit: 1024
live_limit: 96
simulate_sweeps: true
fetch_wild: false
# A small model with few examples needs larger steps than the paper's.
epochs: 3
batch_size: 16
learning_rate: 1.0e-3
lora_learning_rate: 1.5e-3
