"""The process and its machine: devices, ranks, signals, the console and safe writing."""
