"""The mathematics: layers, the graph that they form, and its execution plan."""
