"""Fault codes: what each one means, what is done about it, and how the kernel log shows it."""
