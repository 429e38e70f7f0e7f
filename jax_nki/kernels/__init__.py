"""Our own kernels, in plain NKI. They import only `nki` and each other, and share `lib/`."""
