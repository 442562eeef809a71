# MMLU-Pro and ZeroEval, with the lengths of Llama-3.1-8B's answers.
name: traffic
