"""What a CT shows: its units, the body, the lungs and their function."""
