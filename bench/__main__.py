import sys

if __name__ == "__main__":
    # Workers import this module too, and must not pay for the command's imports.
    from bench.command import main

    sys.exit(main())
