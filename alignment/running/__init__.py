"""Running a job: from a training command to its ranks, and the other ways to start one."""
