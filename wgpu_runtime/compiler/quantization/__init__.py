"""`quantize`, and the passes that keep quantised weights narrow on the device."""
