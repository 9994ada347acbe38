"""`quantize`, and the passes that keep weights quantised on the device."""
