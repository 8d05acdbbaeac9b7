"""Training: the timetable, the batches, the loop, and what keeps a run safe."""
