"""What `cudacnn.train` and `cudacnn.load` do. The commands use the same code."""
