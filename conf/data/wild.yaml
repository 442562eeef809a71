# Evaluates on Instruction-in-the-Wild, after training on Alpaca.
name: wild
