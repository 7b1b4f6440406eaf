"""What dimmerd reports about its decisions: events, status, metrics and history."""
