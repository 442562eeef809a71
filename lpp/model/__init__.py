"""A model on a device: loading, the tokenizer, the paths that compute a step, and their kernels."""
