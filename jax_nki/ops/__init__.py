"""The primitives, one to a module: wrapper, abstract eval, batching, derivatives, lowerings."""
