"""Each feature's strongest rows: finding them in one pass, and showing them as text."""
