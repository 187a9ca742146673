"""Displacement fields: lookups, Jacobians, the inverse and the proof. No files, no anatomy."""
