"""The machine: devices, MPI ranks, signals, files and the terminal."""
