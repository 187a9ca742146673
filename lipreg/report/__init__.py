"""Offline HTML pages about results."""
