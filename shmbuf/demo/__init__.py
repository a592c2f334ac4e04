"""The job behind ``shmbuf demo``: actors swing pendulums, and a learner measures gravity."""
