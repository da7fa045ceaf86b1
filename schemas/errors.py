"""The exception that the command line prints as a message, without a traceback."""


class AgelineError(Exception):
    """An error that the user can fix. Its message names the cause and, where there is one, the remedy."""
