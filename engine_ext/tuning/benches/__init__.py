"""Each kernel at one shape, with work of full size. bench.py says what a bench has."""
