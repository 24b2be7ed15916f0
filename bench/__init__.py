"""The benchmark: jitnn beside other engines. Run `python -m bench --help`."""
