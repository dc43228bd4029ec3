"""Errors whose message is the whole story, so that the command prints no traceback for them."""


class Error(Exception):
    """The base of the errors below."""


class InputError(Error, ValueError):
    """A setting or an argument of a run is wrong, or does not match the stored run."""


class StorageError(Error, OSError):
    """A run's file cannot be read or written."""


class BusyError(StorageError):
    """Another process is writing the file."""


class MissingFileError(InputError, FileNotFoundError):
    """A file that was named does not exist."""


class MissingRunError(MissingFileError):
    """There is no file where a run was expected."""


class FitError(Error, RuntimeError):
    """A fit cannot usefully go on. Its finished iterations are saved."""


class GradientWarning(UserWarning):
    """A verdict says that a fit's gradient is not worth following."""


class SweepWarning(UserWarning):
    """Members of a sweep have failed, or have raised warnings."""
