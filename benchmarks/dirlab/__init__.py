"""Registration methods and their peers, on the DIR-Lab downloads and on pair folders."""
