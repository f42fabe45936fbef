"""Running a policy in the user's simulator."""
