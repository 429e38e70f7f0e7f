"""The primitives, each with its public function and its rules for JAX's transformations."""
