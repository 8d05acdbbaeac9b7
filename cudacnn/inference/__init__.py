"""Using a trained model: prediction, voting over views, ensembles and metrics."""
