"""What the operations compute, in terms of `jitnn.ops`. Images are channels-last unless `nchw`."""
