# Evaluates on the 175 Alpaca seed tasks, after training on Alpaca.
name: seed_tasks
