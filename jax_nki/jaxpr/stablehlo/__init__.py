"""The meaning of a primitive that we have no rule for, taken from its own lowering rule.

Whatever runs on Neuron has one. `lowering.py` applies it, and `reader.py` turns the result back
into JAX operations.
"""
