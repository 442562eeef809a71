"""Numba kernels. Weights and KV keep their type, and all that lies between them is float32."""
