"""The verbs as Python functions. The command line and submitted jobs take the same way to a job."""
