"""PyTorch modules and ATen graphs, as models. Importing this imports torch."""
