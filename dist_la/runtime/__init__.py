"""What a job needs in order to run: ranks, devices, signals and the watchdog."""
