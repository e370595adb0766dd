"""The launch command, and a reading of the job's source that never runs it."""
