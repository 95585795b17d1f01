"""The errors that users are meant to read."""

STOPPED = 75  # the exit status of a job that has saved its work and asks for a requeue. It is EX_TEMPFAIL


class CourseError(Exception):
    """Bad input or a missing prerequisite. The message names the cause and the fix."""

    def _render_traceback_(self) -> list[str]:
        # IPython's hook. Our stack frames would only bury the message.
        return str(self).splitlines()


class Unavailable(CourseError):
    """This machine lacks something. Nobody made a mistake, so work is skipped rather than failed."""
