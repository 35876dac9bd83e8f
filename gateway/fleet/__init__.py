"""Running any number of agents in one process, and sharing them among replicas."""
