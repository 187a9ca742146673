"""What users call: one verb a file, and the result that they share."""
