"""Submit jobs, requeue them, chain their evaluations, and show their state."""
