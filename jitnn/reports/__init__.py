"""Reports on plans and runs, which print in a terminal and render in a notebook."""
