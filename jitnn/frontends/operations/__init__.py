"""Graphs of operands and operations, which NNAPI, NNRt and TFLite models all become."""
