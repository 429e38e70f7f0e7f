"""The recorded form of an NKI kernel, with its checks and its printer. Free of JAX."""
