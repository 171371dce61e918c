"""The entry point of `wr-jax`."""

import importlib.util
import sys

_NEEDS = ("filelock", "flax", "matplotlib", "optuna", "PIL", "rich", "sklearn", "tyro")


def main() -> None:
    """Runs the command, or says what to install."""
    if missing := [name for name in _NEEDS if importlib.util.find_spec(name) is None]:
        sys.exit(
            f"wr-jax: the command needs the extra `experiments` (missing: {', '.join(missing)}). "
            'In a clone of the project, run: pip install ".[experiments]"'
        )
    from wr_jax.experiments import cli

    cli.main()


if __name__ == "__main__":
    main()
