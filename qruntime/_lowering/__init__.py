"""From a model's layers to a program: the graph that families build on, and the blocks that they share."""
