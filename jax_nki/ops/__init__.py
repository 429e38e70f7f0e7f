"""The primitives, each with its wrapper, abstract eval, batching, derivatives and lowerings."""
