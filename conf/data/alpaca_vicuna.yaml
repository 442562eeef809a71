# The paper's split of Alpaca, with its recorded Vicuna-7B lengths.
name: alpaca_vicuna
proxy: HuggingFaceTB/SmolLM2-1.7B-Instruct # predictor=probe reads with it
