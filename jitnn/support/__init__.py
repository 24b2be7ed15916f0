"""Plumbing that every layer above `ir` may use."""

import time

IMPORTED_AT = time.time_ns()
