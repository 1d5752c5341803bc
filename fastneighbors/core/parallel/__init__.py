"""The thread pool, locks and progress bars."""
