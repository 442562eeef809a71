# The paper's split of Alpaca; the model samples the lengths.
name: alpaca
