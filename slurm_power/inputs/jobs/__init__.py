"""Job histories as sites and researchers keep them, and the fast reading of any long CSV file."""
