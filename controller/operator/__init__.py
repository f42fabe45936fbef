"""What operators see and do: the service behind the commands, its HTTP API and its page."""
