"""The recorded form of an NKI kernel, with its checks, costs and printer. Free of JAX."""
