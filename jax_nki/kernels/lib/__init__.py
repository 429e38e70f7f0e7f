"""The tile library, which our kernels and the loop compiler's generated code share."""
