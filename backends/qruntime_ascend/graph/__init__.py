"""Graph mode: how qruntime's ops become nodes of GE, the graph engine that torchair compiles for."""
