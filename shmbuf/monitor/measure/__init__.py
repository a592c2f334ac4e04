"""``shmbuf measure``: runs a job, and finds the peak of its memory from /proc alone."""
