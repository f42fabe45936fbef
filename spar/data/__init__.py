"""Data sets and tables, in the formats that other tools write."""
