"""Joining the experience log, once, into a table with one row for each episode, and reading that table."""
