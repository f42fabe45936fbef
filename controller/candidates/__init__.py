"""Taking a candidate from its submission to its verdict."""
