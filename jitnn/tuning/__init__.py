"""Chooses GPU kernels' schedules by measuring them, and remembers the winners."""
