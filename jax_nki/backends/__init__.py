"""From a recorded kernel to MLIR: the executor on CPU, and AWS's compiler on Neuron."""
