# The paper's split of Alpaca, with its recorded Vicuna-7B lengths.
name: alpaca_vicuna
