"""Other systems that follow the ledger: MLflow, the webhook and traces."""
