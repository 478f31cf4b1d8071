"""Random operators. Each sample is drawn outside the graph and becomes one of its inputs."""
