"""Hand-written CUDA headers and the emulator's C++: data, read by `jitnn.devices`."""
