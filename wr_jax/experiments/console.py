"""Progress bars and messages."""

import rich.console
import rich.progress

# Paths and class names are the user's text, never markup.
console = rich.console.Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def progress_bar() -> rich.progress.Progress:
    """A bar that shows in a terminal only, and leaves no trace."""
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    return rich.progress.Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    )
