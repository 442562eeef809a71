"""What `lpp generate` and `lpp predict` do. Nothing slow is imported until the input is checked."""
