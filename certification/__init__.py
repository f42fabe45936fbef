"""The gate: turns fresh evidence about one frozen policy into a certificate."""
