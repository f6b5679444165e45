"""Where the `opserve` command starts."""

import gc

# Imports make many objects and little garbage. At Python's 700, collecting took a third of the time to start.
_OBJECTS_A_COLLECTION = 100_000


def main() -> None:
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    from . import cli

    cli.main()


if __name__ == "__main__":
    main()
